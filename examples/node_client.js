// A Node.js client that works with every platform. First: npm install @grpc/grpc-js @grpc/proto-loader
// Run: node node_client.js 127.0.0.1:8001 payments '{"amount": 120, "ip.country": "DE"}'
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, model, record] = process.argv.slice(2);
const proto = loader.loadSync(`${__dirname}/inference.proto`, { keepCase: true });
const { GRPCInferenceService } = grpc.loadPackageDefinition(proto).inference;
const client = new GRPCInferenceService(address, grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
if (process.env.LAYA_PLUGINS_API_KEY) {
  metadata.set("triton-grpc-protocol-api-key", process.env.LAYA_PLUGINS_API_KEY);
}
const contents = { bytes_contents: [Buffer.from(record)] };
const inputs = [{ name: "records", datatype: "BYTES", shape: [1, 1], contents }];

client.ModelInfer({ model_name: model, inputs, outputs: [{ name: "details" }] }, metadata, (error, response) => {
  if (error) throw error;
  const [rows] = response.raw_output_contents;
  const decision = JSON.parse(rows.subarray(4, 4 + rows.readUInt32LE(0)));
  console.log(decision.action, "because of", decision.rules);
});
