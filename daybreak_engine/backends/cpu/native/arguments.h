// Converts Python tensors to the views in operators.h. Kernels trust their arguments, so dtypes, shapes and
// strides are checked here and in calls.h. A failed check raises ValueError.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "operators.h"

#define REQUIRE(condition) \
  if (!(condition)) throw std::invalid_argument("an operator needs " #condition)

namespace daybreak {

namespace nb = nanobind;

// This type names no dtype, because nanobind would then convert a tensor of another dtype into a short-lived
// copy. The functions below check dtypes instead.
using Tensor = nb::ndarray<nb::device::cpu>;

// Views a matrix whose rows are contiguous. The second overload also checks its shape.
template <class T>
Rows<T> rows_of(const Tensor& tensor) {
  REQUIRE(tensor.dtype() == nb::dtype<T>());
  REQUIRE(tensor.ndim() == 2 && (tensor.stride(1) == 1 || tensor.shape(1) == 1));
  return {static_cast<T*>(tensor.data()), static_cast<int64_t>(tensor.shape(0)),
          static_cast<int64_t>(tensor.shape(1)), tensor.stride(0)};
}

template <class T = float>
Rows<T> rows_of(const Tensor& tensor, int64_t rows, int64_t width) {
  const Rows<T> view = rows_of<T>(tensor);
  REQUIRE(view.rows == rows && view.width == width);
  return view;
}

inline Floats floats(const Tensor& tensor) { return rows_of<float>(tensor); }
inline Floats floats_like(const Tensor& tensor, const Floats& like) {
  return rows_of(tensor, like.rows, like.width);
}

// Views a [rows, heads, width] or [rows, width] tensor. None gives a view of width 0.
inline Heads heads_of(const Tensor& tensor) {
  if (!tensor.is_valid()) return {};
  if (tensor.ndim() == 2) return Heads::of(floats(tensor));
  REQUIRE(tensor.dtype() == nb::dtype<float>() && tensor.ndim() == 3 &&
          (tensor.stride(2) == 1 || tensor.shape(2) == 1));
  const auto size = [&](int dimension) { return static_cast<int64_t>(tensor.shape(dimension)); };
  return {static_cast<float*>(tensor.data()), size(0), size(1), size(2), tensor.stride(0), tensor.stride(1)};
}

inline Heads heads_like(const Tensor& tensor, const Heads& like) {
  const Heads x = heads_of(tensor);
  REQUIRE(x.rows == like.rows && x.heads == like.heads && x.width == like.width);
  return x;
}

// Views one or more matrices of the same shape.
inline std::vector<Floats> parts_of(const std::vector<Tensor>& tensors) {
  REQUIRE(!tensors.empty());
  std::vector<Floats> parts;
  for (const Tensor& tensor : tensors) parts.push_back(floats_like(tensor, floats(tensors[0])));
  return parts;
}

// Views a recurrent state tensor of shape [slots, width].
inline Floats slots_of(const Tensor& tensor, int64_t width) {
  return rows_of(tensor, tensor.shape(0), width);
}

// Returns the data of a contiguous vector of `size` elements, or null for None.
template <class T = float>
T* vector_of(const Tensor& tensor, int64_t size) {
  if (!tensor.is_valid()) return nullptr;
  REQUIRE(tensor.dtype() == nb::dtype<T>());
  REQUIRE(tensor.ndim() == 1 && static_cast<int64_t>(tensor.size()) == size &&
          (size < 2 || tensor.stride(0) == 1));
  return static_cast<T*>(tensor.data());
}

// Returns the Storage of a float32, bfloat16 or float16 tensor.
inline Storage float_storage(const Tensor& tensor) {
  const auto code = static_cast<nb::dlpack::dtype_code>(tensor.dtype().code);
  if (code == nb::dlpack::dtype_code::Bfloat) return Storage::kBFloat16;
  REQUIRE(code == nb::dlpack::dtype_code::Float && tensor.dtype().bits <= 32);
  return tensor.dtype().bits == 32 ? Storage::kFloat32 : Storage::kFloat16;
}

// Views a [pages, heads, entries, width] cache tensor, in which either of the last two dimensions is
// contiguous. An int8 cache also needs its `scales`, as [pages, heads * entries].
inline Pages pages_of(const Tensor& tensor, const Tensor& scales = {}) {
  REQUIRE(tensor.ndim() == 4 && kPageTokens % tensor.shape(2) == 0);
  const int64_t heads = tensor.shape(1), entries = tensor.shape(2), width = tensor.shape(3);
  const bool token_minor = tensor.stride(2) == 1;
  REQUIRE(tensor.stride(3) == (token_minor ? entries : 1));
  REQUIRE(heads == 1 || (tensor.stride(1) == width * entries && (token_minor || tensor.stride(2) == width)));
  const bool is_int8 = tensor.dtype() == nb::dtype<int8_t>();
  REQUIRE(is_int8 == scales.is_valid());
  return {tensor.data(),
          is_int8 ? Storage::kInt8 : float_storage(tensor),
          tensor.stride(0),
          heads,
          width,
          entries,
          token_minor,
          tensor.stride(2),
          is_int8 ? rows_of(scales, tensor.shape(0), heads * entries) : Floats{}};
}

}  // namespace daybreak
