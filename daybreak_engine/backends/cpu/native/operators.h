// The operators as plain records of their arguments, so that a step can be kept and run again.
// They borrow all memory. What each computes is defined by daybreak_engine/backends/reference.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace daybreak {

constexpr int kPageTokens = 32;
constexpr int kPanel = 16;  // Outputs whose weights lie side by side.
constexpr int kGroup = 32;  // Inputs that share a scale in 4-bit weights.
constexpr int kMaxStreams = 8;

// kAffine4 is kInt4 with finer scales and zero points. kUnpacked is a kernel's own copy of 4-bit weights,
// with a byte for each code.
enum class Storage { kFloat32, kBFloat16, kFloat16, kInt8, kInt4, kFp4, kAffine4, kUnpacked };

template <class T>
struct Rows {
  T* data;
  int64_t rows, width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};
using Floats = Rows<float>;
using Ints = Rows<int32_t>;

// [rows, heads, width]. A plain row is one head.
struct Heads {
  float* data;
  int64_t rows, heads, width, stride, head_stride;
  float* at(int64_t row, int64_t head) const { return data + row * stride + head * head_stride; }
  float* operator[](int64_t index) const {
    return heads == 1 ? at(index, 0) : at(index / heads, index % heads);
  }
  static Heads of(const Floats& x) { return {x.data, x.rows, 1, x.width, x.stride, 0}; }
};

// Four activations that were taken out of a plane, because `dot` could saturate on them.
struct Spill {
  int32_t input;
  int8_t quad[4];
};

// One signed byte of each activation of a row. A 16-bit activation is 256 * high + low, so its
// row can be two planes, and the 8-bit inner steps serve for every width.
struct Plane {
  float scale;
  int8_t* codes;
  // For 8-bit weights:
  int32_t sum;
  int32_t spill_count;
  Spill* spills;
  // For 4-bit weights, and for whole 16-bit activations:
  int32_t* group_starts;
};

// One matrix for each expert or head, each cut into panels. packing.py describes a panel's bytes.
struct Weight {
  const uint8_t* data;
  const float* scales;  // [matrices, panels * kPanel], for kInt8.
  Storage storage;
  int64_t matrices, outputs, inputs, panel_bytes;
  int planes;                      // Bytes of a quantized activation.
  int rotation;                    // Block of the Hadamard rotation, or 0.
  const int32_t* order = nullptr;  // [inputs]: the input that each column meets, if not its own.
  // If not 0, every row's activations are 8-bit codes of this step, less the zero point.
  float static_step = 0;
  int static_zero = 0;
  int64_t panels() const { return (outputs + kPanel - 1) / kPanel; }

  // Quantized input rows lie as all their Plane records, then each plane's codes with its spills or starts.
  int64_t plane_record_bytes(int64_t rows) const { return (rows * planes * sizeof(Plane) + 63) / 64 * 64; }
  int64_t plane_bytes() const {
    const int64_t extra = storage == Storage::kInt8 ? inputs / 4 * sizeof(Spill) : inputs / kGroup * 4;
    // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
    return ((inputs + extra + 63) / 64 | 1) * 64;
  }
  int64_t quantized_bytes(int64_t rows) const {
    return plane_record_bytes(rows) + rows * planes * plane_bytes();
  }
};

// One paged state. A head of a page is [width][entry] if `token_minor`, else [entry][width].
struct Pages {
  void* data;
  Storage storage;
  int64_t page_stride, heads, width;
  int64_t entries;  // In a page: kPageTokens, unless several tokens are pooled into one.
  bool token_minor;
  int64_t entry_stride = token_minor ? 1 : width;  // More, if a single head's entries lie apart.
  Floats scales = {};                              // For kInt8: [pages, heads * entries].
  template <class T>
  T* head(int64_t page, int64_t index) const {
    return static_cast<T*>(data) + page * page_stride + index * width * entries;
  }
  float* head_scales(int64_t page, int64_t index) const { return scales[page] + index * entries; }
};

// Which rows belong to which sequence. The contents are read when an operator runs, not before.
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

struct Gating {
  Activation activation;
  float gate_limit, up_limit;
};

struct Routing {
  bool sigmoid, normalize;
  float scale;
  int64_t groups, active_groups;
};

struct TakeRows {
  const void* table;
  Storage storage;
  int64_t stride;
  const int32_t* indices;
  Floats out;
};

struct Norm {
  Heads x;
  const float *weight, *bias;  // Either may be null.
  float eps;
  bool centre;
  Floats out;
};

struct Scale {
  Floats x;
  float factor;
  Floats out;
};

struct Add {
  Floats x, y;
  float y_factor;
  Floats out;
};

struct FusedAddNorm {
  Add add;
  Norm norm;  // Of the sum.
  Weight consumer_weight;
  Plane* quantized;  // Takes the norm as `consumer_weight` wants it. May be null.
};

struct Activate {
  Floats x;
  Activation activation;
  Floats out;
};

struct Glu {
  Heads gate;
  Floats up;
  Gating gating;
  Floats out;
};

struct RotaryCosSin {
  Ints positions;      // [rows][axes]
  Floats frequencies;  // [axes][pairs]
  float magnitude;
  Floats out;  // The cosines, then the sines.
};

struct ApplyRotaryEmb {
  Heads x;
  Floats cos_sin;
  bool interleaved;
};

struct Hadamard {
  Floats x;
  int block;
  Floats out;
};

struct Linear {
  Heads x;
  Weight weight;
  const float* bias;  // May be null.
  Floats out;
  Plane* quantized = nullptr;  // Of x, if FusedAddNorm made it.
};

struct SelectExperts {
  Floats logits;
  const float* bias;  // May be null.
  Routing routing;
  Floats topk_weights;
  Ints topk_ids;
};

struct FusedExperts {
  Floats x, topk_weights;
  Ints topk_ids;  // Or -1, to leave the choice out.
  Weight gate_up, down;
  Gating gating;
  Floats out;
  Plane* quantized = nullptr;  // Of x, if FusedAddNorm made it.
};

struct ReshapeAndCache {
  Floats x;
  Pages pages;
  Batch batch;
};

struct Attention {
  Floats queries;
  Pages keys, values;
  Batch batch;
  float scale;
  bool causal;
  Floats out;
  float* lse = nullptr;  // [rows, heads], if wanted.
};

struct LatentAttention {
  Heads queries, q_pe;  // The extra parts may have no width.
  Pages latents, k_pe;
  Batch batch;
  Ints topk_indices;  // Without data, each query sees all its past.
  float scale;
  Floats out;
  float* lse = nullptr;  // [rows, heads], if wanted.
  bool in_file = false;  // Selected rows lie in a file mapping, each latent followed by its extra key.
};

struct PoolAndCache {
  Floats keys, gates;
  const float* gate_bias;  // [pool, width]
  Floats open_pools;       // By slot.
  Pages pages;
  Batch batch;
};

struct IndexerTopk {
  Heads queries;
  Floats head_weights;
  Pages keys;
  Batch batch;
  int64_t count;  // Of entries.
  Ints out;
  float* scores = nullptr;  // [rows, count], if wanted.
};

struct IndexedAttention {
  IndexerTopk indexer_topk;
  LatentAttention attention;  // Over what `indexer_topk` writes.
};

struct CausalConv1d {
  Floats x, conv_weight;
  Floats conv_state;  // By slot.
  Batch batch;
  Floats out;
};

struct DeltaRule {
  Heads queries, keys;  // Each serves a run of the values' heads.
  Heads values;
  Heads decay_logits;  // One for each of a head's channels, or one for all.
  Floats beta_logits;
  const float *a_log, *dt_bias;
  std::optional<float> decay_bound;
  Floats state;  // By slot.
  Batch batch;
  Floats out;
};

struct WeightedSum {
  std::vector<Floats> parts;
  Floats weights, out;
};

struct AttentionResidualWeights {
  std::vector<Floats> parts;
  const float *norm, *query;
  float eps;
  Floats out;
};

struct HyperConnectionWeights {
  Floats logits;
  const float *scales, *bias;
  int64_t streams, iterations;
  float eps;
  Floats out;
};

using Operator =
    std::variant<TakeRows, Norm, Scale, Add, FusedAddNorm, Activate, Glu, RotaryCosSin, ApplyRotaryEmb,
                 Hadamard, Linear, SelectExperts, FusedExperts, ReshapeAndCache, Attention, LatentAttention,
                 PoolAndCache, IndexerTopk, IndexedAttention, CausalConv1d, DeltaRule, WeightedSum,
                 AttentionResidualWeights, HyperConnectionWeights>;

}  // namespace daybreak
