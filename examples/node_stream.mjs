// Stream a chat with the TypeScript SDK, from a project that has it installed:
// node node_stream.mjs [GRPC_ADDRESS]

import { Client } from "radixmesh";

const client = new Client(process.argv[2]);
const chat = [{ role: "user", content: "What is the capital of France?" }];
const stream = client.stream(chat, { maxTokens: 16, temperature: 0 });
for await (const chunk of stream) process.stdout.write(chunk.text);
console.log(`\n${stream.result.usage.output} tokens, ended by ${stream.result.finishReason}`);
client.close();
