// The client's side of a GenerateBatch stream, with no I/O: what to send, and what came back.

import { randomUUID } from "node:crypto";
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { fromBatch, invalid, RadixmeshError, Setback } from "./errors.js";
import type * as pb from "./generated/radixmesh/v1/inference.js";
import { generation, type Options, type Prompt, type Request } from "./requests.js";
import { addResponse, type Chunk, Result, resumed } from "./results.js";

/** Enough to keep a GPU full, and well within a server's default queue. */
const MAX_OPEN = 2048;
/** Small, so that the server starts on the first prompts while later ones are on their way. */
const MESSAGE_BYTES = 64 << 10;
const SUBMITS_FIELD = 1;

/** News of one prompt of a batch. Its last update has `done`. */
export interface Update {
  /** The prompt's place in the batch. */
  position: number;
  /** All output so far. */
  result: Result;
  chunks: Chunk[];
  error?: RadixmeshError;
  done: boolean;
}

interface Entry {
  position: number;
  id: string;
  request: Buffer;
  result: Result;
  sentAlone?: boolean;
}

/** Takes prompts only as there is room for them, so there may be any number. */
export class Batch {
  readonly #prompts: Iterator<Prompt | Request>;
  readonly #options: Options;
  readonly #maxOpen: number;
  readonly #name = randomUUID();
  readonly #open = new Map<string, Entry>();
  #again: Entry[] = [];
  #taken = 0;
  #window: number;

  constructor(prompts: Iterable<Prompt | Request>, options: Options, maxOpen = MAX_OPEN) {
    if (typeof prompts === "string") throw invalid("prompts", "must be an array, even of one text");
    if (!(maxOpen >= 1)) throw invalid("maxOpen", "must be at least 1");
    this.#prompts = prompts[Symbol.iterator]();
    this.#options = options;
    this.#maxOpen = this.#window = maxOpen;
  }

  /** Whether a prompt that has not ended has output. */
  get started(): boolean {
    return [...this.#open.values(), ...this.#again].some((entry) => entry.result.started);
  }

  /** After `advance`, false means that the batch has ended. */
  get running(): boolean {
    return this.#open.size > 0;
  }

  /** Fills the window, and gives the ends of prompts that cannot be sent. */
  *advance(send: (message: Buffer) => void): Generator<Update> {
    const writer = new BinaryWriter();
    let size = 0;
    for (
      let entry;
      this.#open.size + 1 <= this.#window && (entry = this.#again.shift() ?? this.#take());
    ) {
      if ("done" in entry) {
        yield entry;
        continue;
      }
      entry.sentAlone = this.#window < 2;
      this.#open.set(entry.id, entry);
      const request = resumed(entry.request, entry.result);
      writer.tag(SUBMITS_FIELD, WireType.LengthDelimited).bytes(request);
      if ((size += request.length) >= MESSAGE_BYTES) {
        send(Buffer.from(writer.finish()));
        size = 0;
      }
    }
    if (size) send(Buffer.from(writer.finish()));
  }

  *receive(message: pb.GenerateBatchResponse): Generator<Update> {
    for (const response of message.responses) {
      const id = response.requestId;
      const error = response.error && fromBatch(response.error);
      // The server cuts an id that is too long.
      const entry =
        this.#open.get(id) ?? [...this.#open.values()].find((each) => each.id.startsWith(id))!;
      const { position, result } = entry;
      const chunks = addResponse(result, response);
      const crowded = error?.code === "overloaded" && !entry.sentAlone;
      const waits = result.started && error?.retryAfterMs !== undefined && !crowded;
      if (error && (error.code === "unavailable" || waits)) throw new Setback(error);
      if (error || result.done) this.#open.delete(entry.id);
      if (crowded) {
        // The batch itself may have filled the queue: keep no more open than the server took.
        this.#window = Math.max(Math.min(this.#open.size, this.#window), 1);
        this.#again.push(entry);
      } else if (error) {
        yield { position, result, chunks, error, done: true };
      } else {
        if (result.done) this.#window = Math.min(this.#window + 1 / this.#window, this.#maxOpen);
        yield { position, result, chunks, done: result.done };
      }
    }
  }

  /** The stream is gone: sends what was open on it again. */
  reopen(): void {
    this.#again = [...this.#open.values(), ...this.#again];
    this.#open.clear();
  }

  #take(): Entry | Update | undefined {
    const { done, value }: IteratorResult<any> = this.#prompts.next();
    if (done) return undefined;
    const position = this.#taken++;
    const result = new Result();
    const { prompt, ...own }: Request = value?.prompt === undefined ? { prompt: value } : value;
    const options = { ...this.#options, ...own };
    const id = options.requestId || `${this.#name}-${position}`;
    try {
      if (this.#open.has(id))
        throw invalid("requestId", `${id} is in this batch twice`, "duplicate_request_id");
      return { position, id, result, request: generation(prompt, { ...options, requestId: id }) };
    } catch (error) {
      if (!(error instanceof RadixmeshError)) throw error;
      return { position, result, chunks: [], error, done: true };
    }
  }
}
