// The operators as plain records of their arguments, so that a step can be kept and run again.
// They borrow all memory. What each computes is defined by engine/backends/reference.py.
#pragma once

#include <cstdint>
#include <variant>

namespace daybreak {

constexpr int kPageTokens = 32;
constexpr int kPanel = 16;  // Outputs whose weights lie side by side.
constexpr int kGroup = 32;  // Inputs that share a scale in 4-bit weights.

enum class Storage { kFloat32, kBFloat16, kFloat16, kInt8, kInt4 };

template <class T>
struct Rows {
  T* data;
  int64_t rows, width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};
using Floats = Rows<float>;
using Ints = Rows<int32_t>;

// One matrix per expert, each cut into panels. packing.py describes a panel's bytes.
struct Weight {
  const uint8_t* data;
  const float* scales;  // [matrices, panels * kPanel], for kInt8.
  Storage storage;
  int64_t matrices, outputs, inputs, panel_bytes;
  int planes;    // Bytes of a quantized activation.
  int rotation;  // Block of the Hadamard rotation, or 0.
  int64_t panels() const { return (outputs + kPanel - 1) / kPanel; }
};

// One paged state. A head of a page is [width][token] if `token_minor`, else [token][width].
struct Pages {
  void* data;
  Storage storage;
  int64_t page_stride, heads, width;
  bool token_minor;
  template <class T>
  T* head(int64_t page, int64_t index) const {
    return static_cast<T*>(data) + page * page_stride + index * width * kPageTokens;
  }
};

// Which rows belong to which sequence. The contents are read when an operator runs, not before.
struct Batch {
  const int32_t* positions;   // [rows]
  const int32_t* row_starts;  // [sequences + 1]
  Ints page_table;            // [sequences, pages]
  int64_t sequences() const { return page_table.rows; }
};

enum class Activation { kSilu, kGeluTanh };

struct TakeRows {
  const void* table;
  Storage storage;
  int64_t stride;
  const int32_t* indices;
  Floats out;
};

struct Norm {
  Floats x;
  const float *weight, *bias;  // The bias may be null.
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

struct Activate {
  Floats x;
  Activation activation;
  Floats out;
};

struct Glu {
  Floats gate, up;
  Activation activation;
  Floats out;
};

struct RotaryAngles {
  const int32_t* positions;
  const float* frequencies;
  float magnitude;
  Floats out;  // The cosines, then the sines.
};

struct Rotate {
  Floats x, angles;
  int64_t head_size;
};

struct Linear {
  Floats x;
  Weight weight;
  const float* bias;  // May be null.
  Floats out;
};

struct Route {
  Floats logits, shares;
  Ints experts;
};

struct Experts {
  Floats x, shares;
  Ints experts;
  Weight gate_up, down;
  Activation activation;
  Floats out;
};

struct Store {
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
};

using Operator = std::variant<TakeRows, Norm, Scale, Add, Activate, Glu, RotaryAngles, Rotate, Linear, Route,
                              Experts, Store, Attention>;

}  // namespace daybreak
