// Which gateway a call goes to, and when it moves to the next.

import { randomInt } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import * as grpc from "@grpc/grpc-js";
import { fromCall, isOutage, RadixmeshError, Setback } from "./errors.js";

const RECOVERY_MS = 60_000;
const ROUND_MS = 100;
const PING_MS = 2000;
const SILENCE_MS = 5000;

export interface ClientOptions {
  /** The default is $RADIXMESH_API_KEY. */
  apiKey?: string;
  /** How long calls look for a gateway after theirs has died or frozen. The default is a minute. */
  recoveryTimeoutMs?: number;
  /** Each call's default, from its start to its end. */
  timeoutMs?: number;
  /** Goes with every call. */
  metadata?: Readonly<Record<string, string>>;
  /** Turns on TLS. */
  tls?: boolean;
  /** A private authority's PEM file, which turns on TLS. With `tls`, $RADIXMESH_CA_CERTS by default. */
  caCerts?: string;
  /** In place of `tls` and `caCerts`. */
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
  readonly #gateways: Gateway[];
  readonly #options: ClientOptions;
  readonly #metadata = new grpc.Metadata();
  readonly #calls = new Set<() => void>();
  #turn: number;
  #closed = false;
  /** Until a gateway has answered, the addresses may be wrong, so no call waits for one. */
  #reached = false;

  constructor(addresses: readonly string[], options: ClientOptions) {
    const wrong = addresses.find((address) => /^\s*$|^https?:/i.test(address));
    if (wrong !== undefined || !addresses.length) {
      throw new TypeError(`"${wrong ?? ""}" is no gRPC address, such as 127.0.0.1:30001`);
    }
    if (!((options.recoveryTimeoutMs ?? 0) >= 0)) {
      throw new TypeError("recoveryTimeoutMs must be at least 0");
    }
    for (const [key, value] of Object.entries(options.metadata ?? {}))
      this.#metadata.set(key, value);
    const hasOwn = this.#metadata.get("authorization").length > 0;
    const apiKey = (options.apiKey ?? (hasOwn ? "" : presetKey())).trim();
    if (apiKey) {
      if (!/^[!-~]+$/.test(apiKey))
        throw new TypeError("an API key has only ASCII letters, digits and punctuation");
      this.#metadata.set("authorization", `Bearer ${apiKey}`);
    }
    const credentials = chooseCredentials(options);
    this.#gateways = addresses.map((address) => new Gateway(address, credentials));
    this.#options = options;
    // Many short-lived clients should not all begin with the same gateway.
    this.#turn = randomInt(addresses.length);
  }

  close(): void {
    this.#closed = true;
    for (const cancel of this.#calls) cancel();
    for (const gateway of this.#gateways) gateway.close();
  }

  /** Yields what `read` makes of a call, which is opened again after each outage. */
  async *call<Call extends { cancel(): void }, Item>(
    { timeoutMs = this.#options.timeoutMs, signal }: CallOptions,
    open: Open<Call>,
    read: (call: Call) => AsyncIterable<Item>,
    hasStarted: () => boolean = () => false,
  ): AsyncGenerator<Item, void> {
    const deadline = Date.now() + (timeoutMs ?? Infinity);
    const count = this.#gateways.length;
    let failures = 0;
    let giveUpAt = Infinity;
    for (let turn = this.#turn++; ; turn++) {
      const gateway = this.#gateways[turn % count]!;
      let call: Call | undefined;
      let error: RadixmeshError;
      const cancel = () => call?.cancel();
      this.#calls.add(cancel);
      signal?.addEventListener("abort", cancel);
      try {
        signal?.throwIfAborted();
        if (!gateway.ready) await gateway.connect(deadline, signal);
        this.#reached ||= gateway.ready;
        call = open(gateway.channel, this.#metadata.clone(), { deadline });
        for await (const item of read(call)) {
          failures = 0;
          yield item;
        }
        return;
      } catch (thrown) {
        signal?.throwIfAborted();
        if (!(isStatus(thrown) || thrown instanceof Setback)) throw thrown;
        error = isStatus(thrown) ? fromCall(thrown, gateway.address) : thrown.error;
      } finally {
        signal?.removeEventListener("abort", cancel);
        this.#calls.delete(cancel);
        cancel();
      }
      const [now, started] = [Date.now(), hasStarted()];
      // A request that has begun is worth waiting for, even at a gateway that is full.
      const pause = isOutage(error) ? ROUND_MS : started ? error.retryAfterMs : undefined;
      if (this.#closed || pause === undefined) throw error;
      if (!failures++) giveUpAt = now + (this.#options.recoveryTimeoutMs ?? RECOVERY_MS);
      if (failures % count && !(started && now >= giveUpAt)) continue;
      if (!this.#reached || now + pause > giveUpAt) throw error;
      // An abort is thrown by the next attempt, as the signal's own reason.
      await sleep(Math.max(Math.min(pause, deadline - now), 0), null, { signal }).catch(() => {});
    }
  }
}

class Gateway {
  readonly channel: grpc.Client;
  #connectingSince?: number;
  #closed = false;

  constructor(
    readonly address: string,
    credentials: grpc.ChannelCredentials,
  ) {
    this.channel = new grpc.Client(address, credentials, settings(address));
  }

  get ready(): boolean {
    const ready = this.#state() === grpc.connectivityState.READY;
    if (ready) this.#connectingSince = undefined;
    return ready;
  }

  close(): void {
    this.#closed = true;
    this.channel.close();
  }

  /** A frozen gateway's kernel accepts a connection, and grpc-js would wait on it for ever. */
  async connect(deadline: number, signal?: AbortSignal): Promise<void> {
    const since = (this.#connectingSince ??= Date.now());
    const { IDLE, CONNECTING } = grpc.connectivityState;
    for (let wait = 1; [IDLE, CONNECTING].includes(this.#state()); wait = Math.min(2 * wait, 20)) {
      if (Date.now() > deadline) return;
      if (Date.now() > since + SILENCE_MS) {
        const message = `the call to ${this.address} failed: it does not answer`;
        throw new Setback(new RadixmeshError(grpc.status.UNAVAILABLE, message));
      }
      await sleep(wait, null, { signal });
    }
    this.#connectingSince = undefined;
    if (this.#closed) throw new RadixmeshError(grpc.status.CANCELLED, "the client is closed");
  }

  #state(): grpc.connectivityState {
    return this.channel.getChannel().getConnectivityState(true);
  }
}

export function isStatus(thrown: unknown): thrown is grpc.ServiceError {
  return (thrown as grpc.ServiceError | undefined)?.metadata instanceof grpc.Metadata;
}

function presetKey(): string {
  const { RADIXMESH_API_KEY: key, RADIXMESH_API_KEY_FILE: path } = process.env;
  return key || (path ? readFileSync(path, "utf8") : "");
}

function chooseCredentials({ tls, caCerts, credentials }: ClientOptions): grpc.ChannelCredentials {
  if (!tls && caCerts === undefined) return credentials ?? grpc.credentials.createInsecure();
  if (credentials) throw new TypeError("give credentials, or tls and caCerts, but not both");
  const path = caCerts ?? (process.env.RADIXMESH_CA_CERTS || undefined);
  if (path === undefined) return grpc.credentials.createSsl();
  const text = readFileSync(path, "utf8").trim();
  if (!text.includes("-----BEGIN CERTIFICATE-----"))
    throw new TypeError(`${path} holds no certificate in PEM`);
  return grpc.credentials.createSsl(Buffer.from(text));
}

function settings(address: string): grpc.ChannelOptions {
  return {
    "grpc.primary_user_agent": "radixmesh-typescript",
    "grpc.max_receive_message_length": -1,
    // By default a gateway that is back could go unnoticed for two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    // A frozen gateway keeps its connections open.
    "grpc.keepalive_time_ms": PING_MS,
    "grpc.keepalive_timeout_ms": SILENCE_MS,
    "grpc.enable_http_proxy": /^(127\.|localhost:|\[::1\])/.test(address) ? 0 : 1,
  };
}
