export type { Update } from "./batch.js";
export { Client } from "./client.js";
export type { BatchOptions, CallOptions, ClientOptions, Stream } from "./client.js";
export { RadixmeshError } from "./errors.js";
export type { Session, Turn } from "./generated/radixmesh/v1/sessions.js";
export type { Input, Message, Options, Prompt, Request } from "./requests.js";
export type { Choice, Chunk, Result } from "./results.js";
export type { Tool, ToolCall, ToolChoice } from "./tools.js";
export * as v1 from "./generated/radixmesh/v1/inference.js";
