// Which gateway a call goes to, and when it moves to the next.

import { randomInt } from "node:crypto";
import * as grpc from "@grpc/grpc-js";
import { fromCall } from "./errors.js";

export interface ClientOptions {
  /** Each call's default, from its start to its end. */
  timeoutMs?: number;
  /** Goes with every call. */
  metadata?: Readonly<Record<string, string>>;
  /** Turns on TLS. */
  credentials?: grpc.ChannelCredentials;
}

export interface CallOptions {
  timeoutMs?: number;
  /** Cancels the call, which then throws the signal's reason. */
  signal?: AbortSignal;
}

/** Opens a call on one gateway. */
export type Open<Call> = (
  channel: grpc.Client,
  metadata: grpc.Metadata,
  options: grpc.CallOptions,
) => Call;

export class Gateways {
  readonly #channels: [string, grpc.Client][];
  readonly #options: ClientOptions;
  readonly #calls = new Set<() => void>();
  #turn: number;

  constructor(addresses: readonly string[], options: ClientOptions) {
    const wrong = addresses.find((address) => /^\s*$|^https?:/i.test(address));
    if (wrong !== undefined || !addresses.length) {
      throw new TypeError(`"${wrong ?? ""}" is no gRPC address, such as 127.0.0.1:30001`);
    }
    const credentials = options.credentials ?? grpc.credentials.createInsecure();
    this.#channels = addresses.map((address) => [
      address,
      new grpc.Client(address, credentials, settings(address)),
    ]);
    this.#options = options;
    // Many short-lived clients should not all begin with the same gateway.
    this.#turn = randomInt(addresses.length);
  }

  close(): void {
    for (const cancel of this.#calls) cancel();
    for (const [, channel] of this.#channels) channel.close();
  }

  /** Yields what `read` makes of a call. While `mayMove`, a gateway that is down passes it on. */
  async *call<Call extends { cancel(): void }, Item>(
    { timeoutMs = this.#options.timeoutMs, signal }: CallOptions,
    open: Open<Call>,
    read: (call: Call) => AsyncIterable<Item>,
    mayMove: () => boolean = () => true,
  ): AsyncGenerator<Item, void> {
    const deadline = Date.now() + (timeoutMs ?? Infinity);
    const metadata = new grpc.Metadata();
    for (const [key, value] of Object.entries(this.#options.metadata ?? {}))
      metadata.set(key, value);
    const first = this.#turn++ % this.#channels.length;
    const route = [...this.#channels.slice(first), ...this.#channels.slice(0, first)];
    for (const [attempt, [address, channel]] of route.entries()) {
      signal?.throwIfAborted();
      const call = open(channel, metadata, { deadline });
      const cancel = () => call.cancel();
      this.#calls.add(cancel);
      signal?.addEventListener("abort", cancel);
      try {
        return yield* read(call);
      } catch (thrown) {
        signal?.throwIfAborted();
        if (!isStatus(thrown)) throw thrown;
        const isLast = attempt === route.length - 1;
        if (thrown.code !== grpc.status.UNAVAILABLE || isLast || !mayMove())
          throw fromCall(thrown, address);
      } finally {
        signal?.removeEventListener("abort", cancel);
        this.#calls.delete(cancel);
        cancel();
      }
    }
  }
}

function isStatus(thrown: unknown): thrown is grpc.ServiceError {
  return (thrown as grpc.ServiceError | undefined)?.metadata instanceof grpc.Metadata;
}

function settings(address: string): grpc.ChannelOptions {
  return {
    "grpc.primary_user_agent": "radixmesh-typescript",
    "grpc.max_receive_message_length": -1,
    // By default a gateway that is back could go unnoticed for two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.enable_http_proxy": /^(127\.|localhost:|\[::1\])/.test(address) ? 0 : 1,
  };
}
