// Prints MiniLM's output with onnxruntime-node.
//
// usage: node client.cjs MODELS TOKEN...

const assert = require("node:assert/strict");
const fs = require("node:fs");
const ort = require("onnxruntime-node");

async function main(models, ...tokens) {
  const session = await ort.InferenceSession.create(`${models}/minilm.onnx`, { intraOpNumThreads: 2 });
  assert.deepEqual(session.outputMetadata[0].shape, ["batch_size", "sequence_length", 384]);
  const row = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
  const feed = { input_ids: row(tokens), attention_mask: row(tokens.map(() => 1)), token_type_ids: row(tokens.map(() => 0)) };
  const [first, second] = await Promise.all([session.run(feed), session.run(feed)]);
  assert.deepEqual(first.last_hidden_state.data, second.last_hidden_state.data);
  // These are Frit's words, so the library was replaced.
  await assert.rejects(session.run({ ...feed, input_ids: row(tokens.map(() => 1e6)) }), /out of range for an axis/);
  await session.release();

  const strings = await ort.InferenceSession.create(fs.readFileSync(`${models}/strings.onnx`));
  const { twice } = await strings.run({ words: new ort.Tensor("string", ["ab", "é"], [2]) });
  assert.deepEqual(twice.data, ["abab", "éé"]);
  await assert.rejects(ort.InferenceSession.create(`${models}/missing.onnx`), /missing/);
  console.log(first.last_hidden_state.data.join("\n"));
}

main(...process.argv.slice(2));
