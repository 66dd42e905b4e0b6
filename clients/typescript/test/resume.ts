// tests/tenants/test_resume.py runs this with two addresses. After the first "begun" it freezes
// one gateway, and after the second it restarts the other.

import assert from "node:assert/strict";
import { once } from "node:events";
import { Client, type Result } from "../src/index.js";

const addresses = process.argv.slice(2);
const client = new Client(addresses);
const chat = [{ role: "user", content: "What day is it?" }];
const options = {
  temperature: 1,
  topK: 8,
  frequencyPenalty: 0.5,
  repetitionPenalty: 1.3,
  topLogprobs: 2,
  promptLogprobsStart: 0,
  ignoreEos: true,
  n: 2,
  maxTokens: 100,
};

/** Calls take turns, so two of each kind meet both gateways. */
async function disturbed(): Promise<Result[]> {
  const sessions = await Promise.all([client.createSession(), client.createSession()]);
  const turns = sessions.map(({ id }) => client.stream(chat, { ...options, n: 1, session: id }));
  const streams = [...turns, client.stream(chat, options), client.stream(chat, options)];
  const batches = [client.streamBatch([chat], options), client.streamBatch([chat], options)];
  const [, updates] = await Promise.all([
    Promise.all(streams.map((stream) => stream.next())),
    Promise.all(batches.map((batch) => batch.next())),
  ]);
  console.log("begun");
  await Promise.all(
    [...streams, ...batches].map(async (rest) => {
      for await (const _ of rest);
    }),
  );
  for (const [at, { id }] of sessions.entries()) {
    const stored = (await client.getSession(id)).turns;
    const replies = stored.map(({ outputMessages }) => outputMessages[0]!.parts[0]!.text);
    assert.deepEqual(replies, [turns[at]!.result.text]);
  }
  return [...streams.map(({ result }) => result), ...updates.map(({ value }) => value!.result)];
}

async function assertUndisturbed(result: Result): Promise<void> {
  const ids = [1, ...result.promptLogprobs.map(({ id }) => id)];
  const n = result.choices.length;
  const wanted = await client.generate(ids, { ...options, n, seed: result.seed });
  assert.deepEqual([result.usage.prompt, result.usage.output], [ids.length, 100 * n]);
  for (const { index, text, tokenIds, logprobs } of wanted.choices) {
    const choice = result.choices[index]!;
    assert.deepEqual([choice.text, choice.tokenIds], [text, tokenIds]);
    assert.equal(choice.logprobs.length, logprobs.length);
    logprobs.forEach(({ logprob }, at) =>
      assert.ok(Math.abs(logprob - choice.logprobs[at]!.logprob) < 1e-3),
    );
  }
}

await Promise.all(addresses.map(() => client.getModel()));
console.log("ready");
await once(process.stdin, "data");
process.stdin.destroy();
const began = performance.now();
const results = await disturbed();
assert.ok(performance.now() - began > 5000, "no call met the frozen gateway");
results.push(...(await disturbed()));
await Promise.all(results.map(assertUndisturbed));
client.close();
