// Defines each operator as a plain struct of its arguments, so that a captured graph can store a step's
// operators and replay them. The structs own no tensor memory. backends/reference.py defines what each
// operator computes, and kernels/ implements it.
//
// The matmul kernels use these terms:
//   panel  The packed weights of 16 consecutive outputs, for all inputs. packing.py gives the layout.
//   group  32 consecutive inputs. 4-bit weights have one scale for each group and output.
//   code   A quantized integer, before its zero point and scale are applied.
//   plane  One byte of every quantized activation in a row. See `Plane`.
//   quad   Four consecutive 8-bit codes, which one 32-bit lane of a dot-product instruction takes.
//   lane   One 32-bit element of a SIMD vector.
//   tile   The block of results that a microkernel accumulates in registers. Its height counts rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace daybreak {

constexpr int kPageTokens = 32;  // Tokens in a page of the KV cache.
constexpr int kPanel = 16;       // Outputs in a packed panel.
constexpr int kGroup = 32;       // Inputs in a quantization group.
constexpr int kMaxStreams = 8;   // Residual streams in a hyper-connection.

// Names the element format of a weight or a cache. kAffine4 is kInt4 with float32 scales and zero points.
// kUnpacked is a kernel's temporary copy of 4-bit weights, with a byte for each code.
enum class Storage { kFloat32, kBFloat16, kFloat16, kInt8, kInt4, kFp4, kAffine4, kUnpacked };

// Views a [rows, width] matrix whose contiguous rows start `stride` elements apart.
template <class T>
struct Rows {
  T* data;
  int64_t rows, width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};
using Floats = Rows<float>;
using Ints = Rows<int32_t>;

// Views a [rows, heads, width] tensor. A matrix is viewed as having one head. `operator[]` indexes the first
// two dimensions as one.
struct Heads {
  float* data;
  int64_t rows, heads, width, stride, head_stride;
  float* at(int64_t row, int64_t head) const { return data + row * stride + head * head_stride; }
  float* operator[](int64_t index) const {
    return heads == 1 ? at(index, 0) : at(index / heads, index % heads);
  }
  static Heads of(const Floats& x) { return {x.data, x.rows, 1, x.width, x.stride, 0}; }
};

// Holds activations that were moved out of a plane because AVX2's `dot` could saturate on them. The
// microkernel adds their products after its main loop. `input` is the index of the quad's first input.
struct DeferredQuad {
  int32_t input;
  int8_t quad[4];
};

// Holds one signed byte of each quantized activation in a row. A 16-bit activation is 256 * high + low, so
// its row splits into two planes, and the 8-bit microkernels serve for every activation width. If
// `uses_int16` is true, a single plane holds the whole 16-bit codes instead.
struct Plane {
  float scale;  // Converts this plane's codes back to floats.
  int8_t* codes;
  // For 8-bit weights: the term that cancels the weights' offset, and the deferred quads.
  int32_t correction;
  int32_t deferred_count;
  DeferredQuad* deferred;
  // For 4-bit weights and for int16 codes: the initial value of each group's accumulator, which cancels the
  // weights' offset.
  int32_t* group_starts;
};

// Views a stack of packed [outputs, inputs] matrices, one for each expert or head, and describes how to
// quantize their input. `data` is [matrices, panels, panel_bytes].
struct Weight {
  const uint8_t* data;
  const float* scales;  // [matrices, panels * kPanel], for kInt8.
  Storage storage;
  int64_t matrices, outputs, inputs, panel_bytes;
  int planes;                      // Bytes in a quantized activation, or 0 for float activations.
  int rotation;                    // Block size of the input's Hadamard rotation, or 0 for none.
  const int32_t* order = nullptr;  // [inputs]: column i multiplies input order[i]. May be null.
  // The scale and zero point of static int8 activation quantization. A scale of 0 means dynamic quantization,
  // with a scale for each row.
  float static_step = 0;
  int static_zero = 0;
  int64_t panels() const { return (outputs + kPanel - 1) / kPanel; }

  // These three size the buffer for `rows` quantized input rows. It holds all the Plane structs first, and
  // then each plane's codes followed by its deferred quads or group starts.
  int64_t plane_record_bytes(int64_t rows) const { return (rows * planes * sizeof(Plane) + 63) / 64 * 64; }
  int64_t plane_bytes() const {
    const int64_t extra = storage == Storage::kInt8 ? inputs / 4 * sizeof(DeferredQuad) : inputs / kGroup * 4;
    // Round up to an odd number of cache lines, so that a tile's rows fall in different cache sets.
    return ((inputs + extra + 63) / 64 | 1) * 64;
  }
  int64_t quantized_bytes(int64_t rows) const {
    return plane_record_bytes(rows) + rows * planes * plane_bytes();
  }
};

// Views one tensor of the paged KV cache. Within a page, each head is [width][entries] if `token_minor`, and
// [entries][width] otherwise. An entry is one token, or one pool of tokens for pooled indexer keys.
struct Pages {
  void* data;
  Storage storage;
  int64_t page_stride, heads, width;
  int64_t entries;  // Entries in a page: kPageTokens divided by the pool size.
  bool token_minor;
  int64_t entry_stride = token_minor ? 1 : width;  // Larger if other data lies between entries.
  Floats scales = {};                              // For kInt8: [pages, heads * entries].
  template <class T>
  T* head(int64_t page, int64_t index) const {
    return static_cast<T*>(data) + page * page_stride + index * width * entries;
  }
  float* head_scales(int64_t page, int64_t index) const { return scales[page] + index * entries; }
};

// Maps a step's rows to sequences, and sequences to pages and recurrent state slots. The arrays are read each
// time an operator runs, so a replayed graph sees their new contents.
struct Batch {
  const int32_t* positions;   // [rows]
  const int32_t* row_starts;  // [sequences + 1]
  Ints page_table;            // [sequences, pages]
  const int32_t* slots;       // [sequences]
  int64_t sequences() const { return page_table.rows; }
  int64_t sequence_of(int64_t row) const {
    return std::upper_bound(row_starts, row_starts + sequences(), row) - row_starts - 1;
  }
};

enum class Activation { kSilu, kSigmoid, kGelu, kGeluTanh, kSitu };

// Describes a GLU: its activation, and the limits that clamp or soft-cap its gate and up values.
struct Gating {
  Activation activation;
  float gate_limit, up_limit;
};

// Describes how an MoE router turns its logits into top-k experts and weights.
struct Routing {
  bool sigmoid, normalize;
  float scale;
  int64_t groups, active_groups;
};

// Gathers out[row] = table[indices[row]], converted to float32.
struct TakeRows {
  const void* table;
  Storage storage;
  int64_t stride;
  const int32_t* indices;
  Floats out;
};

// Computes the RMSNorm of each head of `x`, or its LayerNorm if `centre` is true.
struct Norm {
  Heads x;
  const float *weight, *bias;  // Either may be null.
  float eps;
  bool centre;
  Floats out;
};

// Computes x * factor.
struct Scale {
  Floats x;
  float factor;
  Floats out;
};

// Computes x + y * y_factor.
struct Add {
  Floats x, y;
  float y_factor;
  Floats out;
};

// Computes a residual sum and its norm, and optionally quantizes the norm for the next matmul.
struct FusedAddNorm {
  Add add;
  Norm norm;  // Its input is `add.out`.
  Weight consumer_weight;
  Plane* quantized;  // Receives the norm, quantized for `consumer_weight`. May be null.
};

// Applies an activation function to each element.
struct Activate {
  Floats x;
  Activation activation;
  Floats out;
};

// Computes activation(gate) * up.
struct Glu {
  Heads gate;
  Floats up;
  Gating gating;
  Floats out;
};

// Computes the rotary embedding's cosines and sines for each row's position.
struct RotaryCosSin {
  Ints positions;      // [rows][axes]
  Floats frequencies;  // [axes][pairs]
  float magnitude;
  Floats out;  // [rows][2 * pairs], with the cosines first.
};

// Applies rotary embeddings in place to each head of `x`.
struct ApplyRotaryEmb {
  Heads x;
  Floats cos_sin;
  bool interleaved;
};

// Computes the unnormalized Walsh-Hadamard transform of each `block` channels.
struct Hadamard {
  Floats x;
  int block;
  Floats out;
};

// Computes x @ weight.T + bias, with one matrix of `weight` for each head. `out` is [rows, heads * outputs].
struct Linear {
  Heads x;
  Weight weight;
  const float* bias;  // May be null.
  Floats out;
  Plane* quantized = nullptr;  // `x` as FusedAddNorm quantized it, or null to quantize it here.
};

// Chooses each row's top-k experts from [rows, experts] logits. Both results are [rows, k].
struct SelectExperts {
  Floats logits;
  const float* bias;  // May be null.
  Routing routing;
  Floats topk_weights;
  Ints topk_ids;
};

// Adds each row's `is_token` to the counts of the experts that it was routed to.
struct CountExperts {
  Ints topk_ids;
  const int32_t* is_token;
  int64_t* counts;
  int64_t experts;
};

// Runs each row through its top-k experts' gated MLPs, and sums the results weighted by `topk_weights`.
struct FusedExperts {
  Floats x, topk_weights;
  Ints topk_ids;  // An id of -1 is skipped.
  Weight gate_up, down;
  Gating gating;
  Floats out;
  Plane* quantized = nullptr;  // `x` as FusedAddNorm quantized it, or null to quantize it here.
};

// Writes each row of `x`, [rows, heads * width], to the paged KV cache at the row's position.
struct ReshapeAndCache {
  Floats x;
  Pages pages;
  Batch batch;
};

// Computes grouped-query attention over the paged KV cache. `queries` and `out` are [rows, heads * width].
struct Attention {
  Floats queries;
  Pages keys, values;
  Batch batch;
  float scale;
  bool causal;
  Floats out;
  float* lse = nullptr;  // Receives the scores' log-sum-exp, [rows, heads]. May be null.
};

// Computes causal MLA attention, in which every head uses the cached latents as both keys and values.
struct LatentAttention {
  Heads queries, q_pe;  // `q_pe` and `k_pe` have width 0 if there is no positional part.
  Pages latents, k_pe;
  Batch batch;
  Ints topk_indices;  // The positions that each row attends to. Null data means dense attention.
  float scale;
  Floats out;
  float* lse = nullptr;  // Receives the scores' log-sum-exp, [rows, heads]. May be null.
  bool in_file = false;  // Whether the cache is a mapped file, with each latent followed by its `k_pe`.
};

// Pools the indexer's keys over aligned runs of tokens, and caches one key for each run that completes.
struct PoolAndCache {
  Floats keys, gates;
  const float* gate_bias;  // [pool, width]
  Floats open_pools;       // [slots, 2 * pool * width]: the keys and gates of each unfinished pool.
  Pages pages;
  Batch batch;
};

// Scores the cached indexer keys for each row, and writes the token positions of the top `count` to `out`.
struct IndexerTopk {
  Heads queries;
  Floats head_weights;
  Pages keys;
  Batch batch;
  int64_t count;  // Counts cache entries, each of which is a pool of tokens.
  Ints out;
  float* scores = nullptr;  // Receives the chosen keys' scores, [rows, count]. May be null.
};

// Runs the indexer's top-k and then sparse MLA attention, as one operator.
struct IndexedAttention {
  IndexerTopk indexer_topk;
  LatentAttention attention;  // Its `topk_indices` is `indexer_topk.out`.
};

// Computes the SiLU of a causal depthwise convolution. `conv_weight` is [kernel size, width].
struct CausalConv1d {
  Floats x, conv_weight;
  Floats conv_state;  // [slots, (kernel size - 1) * width]: each sequence's latest inputs.
  Batch batch;
  Floats out;
};

// Computes linear attention by the gated delta rule, and updates each sequence's recurrent state.
struct DeltaRule {
  Heads queries, keys;  // Each of their heads is shared by consecutive value heads.
  Heads values;
  Heads decay_logits;  // For each value head: one logit per key channel, or one for all.
  Floats beta_logits;
  const float *a_log, *dt_bias;
  std::optional<float> decay_bound;
  Floats state;  // [slots, heads * key width * value width]
  Batch batch;
  Floats out;
};

// Computes weighted sums of `parts`, side by side. `weights` is [rows, sums * parts].
struct WeightedSum {
  std::vector<Floats> parts;
  Floats weights, out;
};

// Computes the softmax over `parts` of query . rms_norm(part). `out` is [rows, parts].
struct AttentionResidualWeights {
  std::vector<Floats> parts;
  const float *norm, *query;
  float eps;
  Floats out;
};

// Turns a hyper-connection's [rows, streams * (streams + 2)] logits into mixing weights of the same shape.
struct HyperConnectionWeights {
  Floats logits;
  const float *scales, *bias;
  int64_t streams, iterations;
  float eps;
  Floats out;
};

// These constants, and the three structs after them, mirror backends/sampling_inputs.py.
constexpr int32_t kNoToken = -1, kTopLogprobs = 20, kLogprobsWidth = 1 + 2 * kTopLogprobs;
constexpr int32_t kIsStopToken = 2, kOneOutput = 4;
constexpr int32_t kUsesTopK = 2, kUsesTopP = 4, kUsesMinP = 8, kUsesBias = 16, kUsesPenalties = 32,
                  kUsesLogprobs = 64, kUsesFilters = kUsesTopK | kUsesTopP | kUsesMinP;

struct SamplingParams {
  int32_t options;
  uint32_t seed_low, seed_high;
  int32_t top_k, min_length;
  float temperature, top_p, min_p_gap, repetition_penalty, presence_penalty, frequency_penalty;
};

struct SamplingState {
  const SamplingParams* params;
  Floats bias;
  Ints token_counts;
};

// The arrays are read each time an operator runs. The last three may be null.
struct SamplingBatch {
  const int32_t *rows, *positions, *draft_token_ids, *bitmask_indices;
  Rows<uint8_t> bitmasks;
};

// Says which token a rank's first column of logits stands for, and how to reach the ranks with the others.
struct VocabShard {
  int64_t first_token = 0, ranks = 1;
  // Fills `all` with each rank's `bytes` bytes, in rank order. Only the thread that runs the operator calls
  // it.
  void (*all_gather)(void* group, const void* own, int64_t bytes, void* all, int64_t ranks) = nullptr;
  void* group = nullptr;
};

// Samples a token from each row of `logits`, and counts it in `state`.
struct Sample {
  Floats logits;
  SamplingBatch batch;
  SamplingState state;
  VocabShard shard;
  int32_t* out;
};

// Computes the logprobs of the given tokens and of the likeliest ones. `out` is [rows, kLogprobsWidth].
struct Logprobs {
  Floats logits;
  const int32_t* token_ids;
  VocabShard shard;
  Floats out;
};

// Samples from the logits (hidden @ weight.T) * scale, and computes the logprobs of the rows that use them.
struct LmHeadSample {
  Heads hidden;
  Weight weight;
  float scale;
  Sample sample;  // Its `logits` is scratch space, with rows padded to a multiple of kLogitPadding.
  Floats logprobs;
  Plane* quantized = nullptr;  // `hidden` as FusedAddNorm quantized it, or null to quantize it here.
};
constexpr int kLogitPadding = 256;

using Operator = std::variant<TakeRows, Norm, Scale, Add, FusedAddNorm, Activate, Glu, RotaryCosSin,
                              ApplyRotaryEmb, Hadamard, Linear, SelectExperts, CountExperts, FusedExperts,
                              ReshapeAndCache, Attention, LatentAttention, PoolAndCache, IndexerTopk,
                              IndexedAttention, CausalConv1d, DeltaRule, WeightedSum, Sample, Logprobs,
                              LmHeadSample, AttentionResidualWeights, HyperConnectionWeights>;

}  // namespace daybreak
