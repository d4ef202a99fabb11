// Implements the calls that Python makes, one for each operator. Each checks its tensors, builds the
// operator's struct from operators.h, and runs it on the Machine.
#pragma once

#include <cstring>

#include "arguments.h"
#include "machine.h"

namespace daybreak::calls {

// Extends Batch with the step's number of rows, against which each call checks its tensors.
struct SizedBatch : Batch {
  int64_t rows;
};

// Runs `op` with the GIL released.
inline void run(Machine& machine, const Operator& op) {
  nb::gil_scoped_release released;
  machine.run(op);
}

inline void take_rows(Machine& machine, const Tensor& table, const Tensor& indices, const Tensor& out) {
  REQUIRE(table.ndim() == 2 && table.stride(1) == 1);
  const int64_t rows = indices.size();
  run(machine, TakeRows{table.data(), float_storage(table), table.stride(0),
                        vector_of<int32_t>(indices, rows), rows_of(out, rows, table.shape(1))});
}

inline void norm(Machine& machine, const Tensor& input, const Tensor& weight, const Tensor& bias, float eps,
                 bool centre, const Tensor& out) {
  const Heads x = heads_of(input);
  run(machine, Norm{x, vector_of(weight, x.width), vector_of(bias, x.width), eps, centre,
                    rows_of(out, x.rows, x.heads * x.width)});
}

inline void scale(Machine& machine, const Tensor& x, float factor, const Tensor& out) {
  run(machine, Scale{floats(x), factor, floats_like(out, floats(x))});
}

inline void add(Machine& machine, const Tensor& input, const Tensor& y, float y_factor, const Tensor& out) {
  const Floats x = floats(input);
  run(machine, Add{x, floats_like(y, x), y_factor, floats_like(out, x)});
}

// Views `memory` as `rows` input rows quantized for `consumer_weight`. Returns null for None.
inline Plane* planes_of(const Tensor& memory, const Weight& consumer_weight, int64_t rows) {
  return reinterpret_cast<Plane*>(vector_of<uint8_t>(memory, consumer_weight.quantized_bytes(rows)));
}

inline void fused_add_norm(Machine& machine, const Tensor& input, const Tensor& y, float y_factor,
                           const Tensor& weight, const Tensor& bias, float eps, const Weight* consumer_weight,
                           const Tensor& sum, const Tensor& out, const Tensor& quantized) {
  const Floats x = floats(input);
  REQUIRE(!consumer_weight ||
          (consumer_weight->inputs == x.width && consumer_weight->planes && quantized.is_valid()));
  const Add add{x, floats_like(y, x), y_factor, floats_like(sum, x)};
  const Norm norm{Heads::of(add.out), vector_of(weight, x.width), vector_of(bias, x.width), eps,
                  bias.is_valid(),    floats_like(out, x)};
  run(machine, FusedAddNorm{add, norm, consumer_weight ? *consumer_weight : Weight{},
                            consumer_weight ? planes_of(quantized, *consumer_weight, x.rows) : nullptr});
}

inline void activate(Machine& machine, const Tensor& x, Activation activation, const Tensor& out) {
  run(machine, Activate{floats(x), activation, floats_like(out, floats(x))});
}

inline void glu(Machine& machine, const Tensor& input, const Tensor& up, const Gating& gating,
                const Tensor& out) {
  const Heads gate = heads_of(input);
  const int64_t width = gate.heads * gate.width;
  run(machine, Glu{gate, rows_of(up, gate.rows, width), gating, rows_of(out, gate.rows, width)});
}

inline void rotary_cos_sin(Machine& machine, const Tensor& positions, const Tensor& frequencies,
                           float magnitude, const Tensor& result) {
  const Ints position_ids = rows_of<int32_t>(positions);
  const Floats out = floats(result);
  REQUIRE(position_ids.rows == out.rows);
  run(machine,
      RotaryCosSin{position_ids, rows_of(frequencies, position_ids.width, out.width / 2), magnitude, out});
}

inline void apply_rotary_emb(Machine& machine, const Tensor& input, const Tensor& table, bool interleaved) {
  const Heads x = heads_of(input);
  const Floats cos_sin = floats(table);
  REQUIRE(cos_sin.rows == x.rows && cos_sin.width <= x.width);
  run(machine, ApplyRotaryEmb{x, cos_sin, interleaved});
}

inline void hadamard(Machine& machine, const Tensor& input, int block, const Tensor& out) {
  const Floats x = floats(input);
  REQUIRE((block == 32 || block == 64 || block == 128) && x.width % block == 0);
  run(machine, Hadamard{x, block, floats_like(out, x)});
}

inline void linear(Machine& machine, const Tensor& input, const Weight& weight, const Tensor& bias,
                   const Tensor& out, const Tensor& quantized) {
  const Heads x = heads_of(input);
  REQUIRE(x.width == weight.inputs && x.heads == weight.matrices);
  run(machine,
      Linear{x, weight, vector_of(bias, weight.outputs), rows_of(out, x.rows, x.heads * weight.outputs),
             planes_of(quantized, weight, x.rows * x.heads)});
}

inline void select_experts(Machine& machine, const Tensor& input, const Tensor& bias, const Routing& routing,
                           const Tensor& weights, const Tensor& topk_ids) {
  const Floats logits = floats(input), topk_weights = floats(weights);
  REQUIRE(topk_weights.rows == logits.rows && topk_weights.width <= logits.width);
  REQUIRE(routing.groups == 1 || (logits.width % routing.groups == 0 && logits.width >= 2 * routing.groups));
  run(machine, SelectExperts{logits, vector_of(bias, logits.width), routing, topk_weights,
                             rows_of<int32_t>(topk_ids, topk_weights.rows, topk_weights.width)});
}

inline void count_experts(Machine& machine, const Tensor& ids, const Tensor& is_token, const Tensor& counts) {
  const Ints topk_ids = rows_of<int32_t>(ids);
  const int64_t experts = counts.size();
  REQUIRE(experts > 0);
  run(machine, CountExperts{topk_ids, vector_of<int32_t>(is_token, topk_ids.rows),
                            vector_of<int64_t>(counts, experts), experts});
}

inline void fused_experts(Machine& machine, const Tensor& input, const Tensor& weights,
                          const Tensor& topk_ids, const Weight& gate_up, const Weight& down,
                          const Gating& gating, const Tensor& out, const Tensor& quantized) {
  const Floats x = floats(input), topk_weights = floats(weights);
  REQUIRE(topk_weights.rows == x.rows && x.width == gate_up.inputs && gate_up.matrices == down.matrices);
  REQUIRE(gate_up.outputs == 2 * down.inputs && down.inputs % kPanel == 0 && down.outputs % kPanel == 0);
  run(machine,
      FusedExperts{x, topk_weights, rows_of<int32_t>(topk_ids, x.rows, topk_weights.width), gate_up, down,
                   gating, rows_of(out, x.rows, down.outputs), planes_of(quantized, gate_up, x.rows)});
}

inline void reshape_and_cache(Machine& machine, const Tensor& x, const Pages& pages,
                              const SizedBatch& batch) {
  REQUIRE(pages.entries == kPageTokens);
  run(machine, ReshapeAndCache{rows_of(x, batch.rows, pages.heads * pages.width), pages, batch});
}

inline void attention(Machine& machine, const Tensor& input, const Pages& keys, const Pages& values,
                      const SizedBatch& batch, float scale, bool causal, const Tensor& out,
                      const Tensor& lse) {
  const Floats queries = floats(input);
  REQUIRE(keys.token_minor && !values.token_minor && keys.storage == values.storage &&
          keys.heads == values.heads);
  REQUIRE(queries.rows == batch.rows && queries.width % (keys.heads * keys.width) == 0 &&
          keys.entries == kPageTokens);
  run(machine, Attention{queries, keys, values, batch, scale, causal,
                         rows_of(out, batch.rows, queries.width / keys.width * values.width),
                         vector_of(lse, batch.rows * queries.width / keys.width)});
}

// Builds the operator without running it, so that the caller can run it alone or in `indexed_attention`.
inline LatentAttention latent_attention(const Tensor& input, const Tensor& q_pe_input, const Pages& latents,
                                        const Tensor& k_pe_pages, const SizedBatch& batch,
                                        const Tensor& selected, float scale, bool in_file, const Tensor& out,
                                        const Tensor& lse) {
  const Heads queries = heads_of(input), q_pe = heads_of(q_pe_input);
  const Pages k_pe = q_pe.width ? pages_of(k_pe_pages) : Pages{};
  REQUIRE(queries.rows == batch.rows && queries.width == latents.width && !latents.token_minor);
  REQUIRE(q_pe.width == k_pe.width && !k_pe.token_minor);
  REQUIRE(!q_pe.width || (q_pe.rows == batch.rows && q_pe.heads == queries.heads));
  const Ints topk_indices =
      selected.is_valid() ? rows_of<int32_t>(selected, batch.rows, selected.shape(1)) : Ints{};
  return {queries,
          q_pe,
          latents,
          k_pe,
          batch,
          topk_indices,
          scale,
          rows_of(out, batch.rows, queries.heads * queries.width),
          vector_of(lse, batch.rows * queries.heads),
          in_file && topk_indices.data};
}

inline void pool_and_cache(Machine& machine, const Tensor& input, const Tensor& gates,
                           const Tensor& gate_bias, const Tensor& open_pools, const Tensor& state,
                           const SizedBatch& batch) {
  const Pages pages = pages_of(state);
  REQUIRE(pages.token_minor && pages.heads == 1);
  const Floats keys = rows_of(input, batch.rows, pages.width);
  const int64_t size = kPageTokens / pages.entries * pages.width;
  run(machine, PoolAndCache{keys, floats_like(gates, keys), vector_of(gate_bias, size),
                            slots_of(open_pools, 2 * size), pages, batch});
}

// Builds the operator without running it, so that the caller can run it alone or in `indexed_attention`.
inline IndexerTopk indexer_topk(const Tensor& input, const Tensor& head_weights, const Tensor& key_pages,
                                const SizedBatch& batch, int64_t count, const Tensor& out,
                                const Tensor& scores) {
  const Heads queries = heads_of(input);
  const Pages keys = pages_of(key_pages);
  REQUIRE(queries.rows == batch.rows && queries.width == keys.width && keys.token_minor && count > 0);
  return {queries,
          rows_of(head_weights, batch.rows, queries.heads),
          keys,
          batch,
          count,
          rows_of<int32_t>(out, batch.rows, (count + 1) * (kPageTokens / keys.entries) - 1),
          vector_of(scores, batch.rows * count)};
}

inline void indexed_attention(Machine& machine, const IndexerTopk& indexer_topk,
                              const LatentAttention& attention) {
  REQUIRE(attention.topk_indices.data == indexer_topk.out.data &&
          attention.queries.rows == indexer_topk.queries.rows);
  run(machine, IndexedAttention{indexer_topk, attention});
}

inline void causal_conv1d(Machine& machine, const Tensor& input, const Tensor& weights,
                          const Tensor& conv_state, const SizedBatch& batch, const Tensor& out) {
  const Floats conv_weight = floats(weights), x = rows_of(input, batch.rows, conv_weight.width);
  REQUIRE(x.width % kGroup == 0);
  run(machine, CausalConv1d{x, conv_weight, slots_of(conv_state, (conv_weight.rows - 1) * x.width), batch,
                            floats_like(out, x)});
}

inline void delta_rule(Machine& machine, const Tensor& input, const Tensor& keys, const Tensor& value_input,
                       const Tensor& decay_logits, const Tensor& beta_logits, const Tensor& a_log,
                       const Tensor& dt_bias, std::optional<float> decay_bound, const Tensor& state,
                       const SizedBatch& batch, const Tensor& out) {
  const Heads queries = heads_of(input), values = heads_of(value_input), decays = heads_of(decay_logits);
  const int64_t heads = values.heads, size = queries.width;
  REQUIRE(queries.rows == batch.rows && size % kGroup == 0);
  REQUIRE(values.rows == batch.rows && values.width == size && heads % queries.heads == 0);
  REQUIRE(decays.rows == batch.rows && decays.heads == heads && (decays.width == size || decays.width == 1));
  run(machine,
      DeltaRule{queries, heads_like(keys, queries), values, decays, rows_of(beta_logits, batch.rows, heads),
                vector_of(a_log, heads), vector_of(dt_bias, heads * decays.width), decay_bound,
                slots_of(state, heads * size * size), batch, rows_of(out, batch.rows, heads * size)});
}

inline void weighted_sum(Machine& machine, const std::vector<Tensor>& inputs, const Tensor& factors,
                         const Tensor& out) {
  const std::vector<Floats> parts = parts_of(inputs);
  const Floats weights = floats(factors);
  REQUIRE(weights.rows == parts[0].rows && weights.width % parts.size() == 0);
  run(machine,
      WeightedSum{parts, weights, rows_of(out, weights.rows, weights.width / parts.size() * parts[0].width)});
}

inline void attention_residual_weights(Machine& machine, const std::vector<Tensor>& inputs,
                                       const Tensor& norm, const Tensor& query, float eps,
                                       const Tensor& out) {
  const std::vector<Floats> parts = parts_of(inputs);
  const int64_t width = parts[0].width;
  run(machine, AttentionResidualWeights{parts, vector_of(norm, width), vector_of(query, width), eps,
                                        rows_of(out, parts[0].rows, parts.size())});
}

inline void hyper_connection_weights(Machine& machine, const Tensor& input, const Tensor& scales,
                                     const Tensor& bias, int64_t streams, int64_t iterations, float eps,
                                     const Tensor& out) {
  const Floats logits = floats(input);
  REQUIRE(streams <= kMaxStreams && logits.width == streams * (streams + 2) && iterations > 0);
  run(machine, HyperConnectionWeights{logits, vector_of(scales, 3), vector_of(bias, logits.width), streams,
                                      iterations, eps, floats_like(out, logits)});
}

// Calls the Python function `group`, which maps this rank's bytes to those of all the ranks.
inline void all_gather_in_python(void* group, const void* own, int64_t bytes, void* all, int64_t ranks) {
  nb::gil_scoped_acquire acquired;
  const auto gathered = nb::cast<nb::bytes>(nb::handle(static_cast<PyObject*>(group))(nb::bytes(own, bytes)));
  REQUIRE(static_cast<int64_t>(gathered.size()) == bytes * ranks);
  std::memcpy(all, gathered.data(), gathered.size());
}

inline VocabShard vocab_shard(int64_t first_token, int64_t ranks, nb::handle all_gather) {
  return {first_token, ranks, all_gather_in_python, all_gather.ptr()};
}

inline Sample sample(const Tensor& input, const Tensor& rows, const Tensor& positions,
                     const Tensor& draft_token_ids, const Tensor& bitmasks, const Tensor& bitmask_indices,
                     const Tensor& params, const Tensor& bias, const Tensor& token_counts,
                     const VocabShard& shard, const Tensor& out) {
  const Floats logits = floats(input);
  const auto each_row = [&](const Tensor& tensor) { return vector_of<int32_t>(tensor, logits.rows); };
  const SamplingBatch batch{each_row(rows), each_row(positions), each_row(draft_token_ids),
                            each_row(bitmask_indices),
                            bitmasks.is_valid() ? rows_of<uint8_t>(bitmasks) : Rows<uint8_t>{}};
  REQUIRE(logits.width > 0);
  REQUIRE(!batch.bitmask_indices || 8 * batch.bitmasks.width >= shard.first_token + logits.width);
  const Ints table = rows_of<int32_t>(params);
  REQUIRE(table.width * sizeof(int32_t) == sizeof(SamplingParams) && table.stride == table.width);
  const SamplingState state{reinterpret_cast<const SamplingParams*>(table.data),
                            rows_of(bias, table.rows, logits.width),
                            rows_of<int32_t>(token_counts, table.rows, logits.width)};
  return {logits, batch, state, shard, each_row(out)};
}

inline void logprobs(Machine& machine, const Tensor& input, const Tensor& token_ids, const VocabShard& shard,
                     const Tensor& out) {
  const Floats logits = floats(input);
  run(machine, Logprobs{logits, vector_of<int32_t>(token_ids, logits.rows), shard,
                        rows_of(out, logits.rows, kLogprobsWidth)});
}

inline void lm_head_sample(Machine& machine, const Tensor& input, const Weight& weight, float scale,
                           const Sample& sample, const Tensor& logprobs, const Tensor& quantized) {
  const Floats &logits = sample.logits, hidden = rows_of(input, logits.rows, weight.inputs);
  REQUIRE(weight.matrices == 1 && weight.outputs == logits.width && logits.stride % kLogitPadding == 0);
  run(machine,
      LmHeadSample{Heads::of(hidden), weight, scale, sample, rows_of(logprobs, logits.rows, kLogprobsWidth),
                   planes_of(quantized, weight, logits.rows)});
}

}  // namespace daybreak::calls
