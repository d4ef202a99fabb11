// Streams an answer over gRPC, through code generated from inference.proto.
//
//     npm install && npm run generate && node client.js [ADDRESS]

import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { Inference } from "./generated/daybreak/v1/inference_pb.js";

const address = process.argv[2] ?? "127.0.0.1:50051";
const client = createClient(Inference, createGrpcTransport({ baseUrl: `http://${address}` }));

const request = { messages: [{ role: "user", content: "Why is the sky blue?" }], maxTokens: 64 };
for await (const delta of client.generate(request)) {
  process.stdout.write(delta.text);
  if (delta.usage) console.log(`\n(${delta.usage.completionTokens} tokens, seed ${delta.seed})`);
}
