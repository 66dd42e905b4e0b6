// A request's output, put together from its responses.

import { cutOff } from "./errors.js";
import * as pb from "./generated/radixmesh/v1/inference.js";
import type { Message } from "./requests.js";
import type { ToolCall } from "./tools.js";

/** The next tokens of one choice. Where one chunk ends and the next begins means nothing. */
export interface Chunk {
  /** Which of the n choices this is. */
  index: number;
  text: string;
  reasoning: string;
  toolCalls: ToolCall[];
  tokenIds: number[];
  logprobs: pb.TokenLogprob[];
  hiddenStates: number[][];
  /** At the choice's end: "stop", "length", "tool_calls", "cancelled", or one that is newer. */
  finishReason?: string;
  /** The stop string or token. */
  matched?: string | number;
}

/** All chunks of one choice, joined. */
export interface Choice extends Chunk {
  /** Known once it has finished. */
  reasoningTokens: number;
}

/** All that has come for one request. The getters are those of the first choice. */
export class Result {
  requestId = "";
  choices: [Choice, ...Choice[]] = [emptyChoice(0)];
  /** Of the prompt's last tokens, from `promptLogprobsStart` on. The very first has none. */
  promptLogprobs: pb.TokenLogprob[] = [];
  promptHiddenStates: number[][] = [];
  seed = 0n;
  fingerprint = "";
  weightVersion = "";
  resumeToken: Uint8Array = new Uint8Array();
  usage = pb.Usage.create();
  timings = pb.Timings.create();
  started = false;
  done = false;

  get text(): string {
    return this.choices[0].text;
  }

  get reasoning(): string {
    return this.choices[0].reasoning;
  }

  get toolCalls(): ToolCall[] {
    return this.choices[0].toolCalls;
  }

  /** The assistant's turn, to add to the chat. */
  get message(): Message {
    const calls = this.toolCalls.map(({ id, name, arguments: text }) => ({
      id,
      type: "function" as const,
      function: { name, arguments: text },
    }));
    return {
      role: "assistant",
      content: this.text,
      ...(this.reasoning && { reasoning_content: this.reasoning }),
      ...(calls.length > 0 && { tool_calls: calls }),
    };
  }

  get tokenIds(): number[] {
    return this.choices[0].tokenIds;
  }

  get logprobs(): pb.TokenLogprob[] {
    return this.choices[0].logprobs;
  }

  get finishReason(): string | undefined {
    return this.choices[0].finishReason;
  }

  /** JSON has no bigint. */
  toJSON(): object {
    return { ...this, seed: String(this.seed), resumeToken: undefined };
  }
}

/** Brings `result` up to date, and returns what is new. */
export function addResponse(result: Result, response: pb.GenerateResponse): Chunk[] {
  const { requestId, started, usage, timings } = response;
  if (started) {
    Object.assign(result, {
      started: true,
      requestId,
      seed: started.seed,
      fingerprint: started.fingerprint,
      weightVersion: started.weightVersion,
      resumeToken: Buffer.from(started.resumeToken),
    });
    result.usage.prompt = started.promptTokens;
  }
  append(result.promptLogprobs, response.promptLogprobs?.entries ?? []);
  append(result.promptHiddenStates, rows(response.promptHiddenStates));
  const chunks = response.chunks.map((chunk) => addChunk(result.choices, chunk));
  if (usage) {
    Object.assign(result, { done: true, usage, timings: timings ?? result.timings });
  }
  return chunks;
}

/** An encoded request, asking for what `result` still lacks. Protobuf messages merge end to end. */
export function resumed(request: Buffer, result: Result): Buffer {
  if (!result.started) return request;
  const resume = {
    token: Buffer.from(result.resumeToken),
    choices: result.choices.map(({ index, tokenIds, finishReason, reasoningTokens }) => ({
      index,
      reasoningTokens,
      tokenIds,
      finished: finishReason !== undefined,
    })),
    promptLogprobsReceived: result.promptLogprobs.length,
    promptHiddenStatesReceived: result.promptHiddenStates.length,
  };
  const rest = pb.GenerateRequest.create({ requestId: result.requestId, resume });
  return Buffer.concat([request, pb.GenerateRequest.encode(rest).finish()]);
}

function addChunk(choices: Choice[], message: pb.Chunk): Chunk {
  const { index, tokenOffset, tokenIds, logprobs, finish } = message;
  while (index >= choices.length) choices.push(emptyChoice(choices.length));
  const choice = choices[index]!;
  if (tokenOffset !== choice.tokenIds.length) {
    throw cutOff(`token ${tokenOffset} came in place of ${choice.tokenIds.length}`);
  }
  const text = message.deltas.map((delta) => delta.text ?? "").join("");
  const chunk: Chunk = {
    index,
    text,
    reasoning: message.deltas.map((delta) => delta.reasoning ?? "").join(""),
    toolCalls: message.deltas.flatMap((delta) => delta.toolCall ?? []),
    tokenIds,
    logprobs,
    hiddenStates: rows(message.hiddenStates),
  };
  if (finish) {
    const reason = pb.FinishReason[finish.reason] ?? "unknown";
    chunk.finishReason = choice.finishReason = reason.replace("FINISH_REASON_", "").toLowerCase();
    chunk.matched = choice.matched = finish.string ?? finish.tokenId;
    choice.reasoningTokens = finish.reasoningTokens;
  }
  choice.text += text;
  choice.reasoning += chunk.reasoning;
  for (const part of chunk.toolCalls) {
    (choice.toolCalls[part.index] ??= { ...part, arguments: "" }).arguments += part.arguments;
  }
  append(choice.tokenIds, tokenIds);
  append(choice.logprobs, logprobs);
  append(choice.hiddenStates, chunk.hiddenStates);
  return chunk;
}

function emptyChoice(index: number): Choice {
  return {
    index,
    text: "",
    reasoning: "",
    reasoningTokens: 0,
    toolCalls: [],
    tokenIds: [],
    logprobs: [],
    hiddenStates: [],
  };
}

function rows(matrix: pb.Matrix | undefined): number[][] {
  if (!matrix?.columns) return [];
  const { columns, values } = matrix;
  return Array.from({ length: values.length / columns }, (_, row) =>
    values.slice(row * columns, (row + 1) * columns),
  );
}

/** Spreading a long array into `push` overflows the stack. */
function append<T>(all: T[], more: T[]): void {
  for (const item of more) all.push(item);
}
