// Tools and their calls, from OpenAI's shapes to the API's messages.

import * as pb from "./generated/radixmesh/v1/inference.js";

/** A function's fields may be nested, as in chat completions, or not. */
type Nested<Fields> = { type?: "function" } & (Fields | { function: Fields });

interface Declared {
  name: string;
  description?: string;
  /** A JSON Schema. */
  parameters?: object;
  strict?: boolean;
}

interface Called {
  name: string;
  arguments: string | object;
}

export type Tool = Nested<Declared>;

export type ToolChoice = "auto" | "none" | "required" | Nested<{ name: string }>;

/** In a chunk, the next part of one: only the first has its id and name. */
export interface ToolCall {
  index: number;
  id: string;
  name: string;
  /** JSON text, which is whole if the finish reason is "tool_calls". */
  arguments: string;
}

/** One that an earlier turn made. */
export type EarlierCall = { id: string } & Nested<Called>;

const MODES = new Map([
  ["auto", pb.ToolMode.TOOL_MODE_AUTO],
  ["none", pb.ToolMode.TOOL_MODE_NONE],
  ["required", pb.ToolMode.TOOL_MODE_REQUIRED],
]);

export function toTool(tool: Tool): pb.DeepPartial<pb.Tool> {
  const { name, description, parameters, strict, ...rest } = fieldsOf<Declared>(tool);
  const [unknown] = Object.keys(rest);
  if (unknown) throw new Error(`a tool's ${unknown} is not supported`);
  return { name, description, strict, parametersJson: json(parameters) };
}

export function toChoice(choice: ToolChoice): pb.DeepPartial<pb.ToolChoice> {
  if (typeof choice === "object") return { name: fieldsOf<{ name: string }>(choice).name ?? "" };
  if (MODES.has(choice)) return { mode: MODES.get(choice) };
  throw new Error('it is "auto", "none", "required" or { name }');
}

export function toCall(call: EarlierCall): pb.DeepPartial<pb.ToolCall> {
  const fields = fieldsOf<Called>(call);
  return { id: call.id, name: fields.name, argumentsJson: json(fields.arguments) };
}

function fieldsOf<Fields extends object>(value: Nested<Fields>): Fields {
  const { type, function: nested, ...rest } = value as { type?: string; function?: Fields };
  if (typeof value !== "object" || (type ?? "function") !== "function")
    throw new Error("each needs to be an object that describes a function");
  return { ...rest, ...nested } as Fields;
}

function json(value: unknown): string | undefined {
  return typeof value === "string" ? value : JSON.stringify(value ?? undefined);
}
