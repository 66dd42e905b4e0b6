// What the SDK throws, and how it reads a gRPC status.

import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";
import { type ServiceError, status as Status } from "@grpc/grpc-js";
import type * as pb from "./generated/radixmesh/v1/inference.js";

/** A request was refused, or did not run to its end. */
export class RadixmeshError extends Error {
  override readonly name = "RadixmeshError";
  /** Stable, such as "context_length_exceeded". If no server gave one, the status's name. */
  readonly code: string;
  /** The field at fault. */
  readonly param?: string;
  /** After this long, the same request may succeed. */
  retryAfterMs?: number;

  constructor(
    readonly status: Status,
    message: string,
    code = "",
    param = "",
  ) {
    super(message);
    this.code = code || (Status[status] ?? "unknown").toLowerCase();
    this.param = param || undefined;
  }
}

/** Thrown in place of a gRPC status, to make a call wait or try another gateway. */
export class Setback extends Error {
  constructor(readonly error: RadixmeshError) {
    super(error.message);
  }
}

export function invalid(param: string, complaint: string, code = "invalid_value"): RadixmeshError {
  return new RadixmeshError(Status.INVALID_ARGUMENT, `${param} ${complaint}`, code, param);
}

export function cutOff(what: string): RadixmeshError {
  return new RadixmeshError(Status.DATA_LOSS, what);
}

export function fromBatch({
  code,
  message,
  reason,
  param,
  retrySeconds,
}: pb.Error): RadixmeshError {
  const error = new RadixmeshError(code, message, reason, param);
  if (retrySeconds !== undefined) error.retryAfterMs = retrySeconds * 1e3;
  return error;
}

/** Whether the gateway is gone, or going. gRPC has several ways to say so. */
export function isOutage({ code, message }: RadixmeshError): boolean {
  if (code === "internal") return message.includes("RST_STREAM");
  return code === "unavailable" || code === "cancelled";
}

export function fromCall(failed: ServiceError, address: string): RadixmeshError {
  const details = fields(failed.metadata.get("grpc-status-details-bin")[0] as Buffer, 3);
  const detail = (name: string) =>
    details
      .filter((any) => text(any, 1).endsWith(`/google.rpc.${name}`))
      .flatMap((any) => fields(any, 2))[0];
  const info = detail("ErrorInfo");
  if (!info) {
    return new RadixmeshError(failed.code, `the call to ${address} failed: ${failed.details}`);
  }
  const param = fields(info, 3).find((entry) => text(entry, 1) === "param");
  const error = new RadixmeshError(failed.code, failed.details, text(info, 1), text(param, 2));
  const [delay] = fields(detail("RetryInfo"), 1);
  if (delay) {
    error.retryAfterMs = integer(delay, 1) * 1e3 + integer(delay, 2) / 1e6;
  }
  return error;
}

/** Reads by field number, which spares the SDK a copy of Google's RPC protos. */
function fields(message: Uint8Array | undefined, wanted: number): Uint8Array[] {
  const reader = new BinaryReader(message ?? new Uint8Array());
  const found = [];
  while (reader.pos < reader.len) {
    const [number, type] = reader.tag();
    const value = type === WireType.LengthDelimited ? reader.bytes() : reader.skip(type, number);
    if (number === wanted) found.push(value);
  }
  return found;
}

function text(message: Uint8Array | undefined, number: number): string {
  return Buffer.concat(fields(message, number)).toString();
}

function integer(message: Uint8Array, number: number): number {
  const [varint] = fields(message, number);
  return varint ? Number(new BinaryReader(varint).int64()) : 0;
}
