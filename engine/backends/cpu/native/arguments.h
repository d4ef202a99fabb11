// From Python tensors to the operators' records. Shapes are checked here, since kernels trust them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "operators.h"

#define REQUIRE(condition) \
  if (!(condition)) throw std::invalid_argument("an operator needs " #condition)

namespace daybreak {

namespace nb = nanobind;

// Typed by hand: given a type, nanobind would convert a wrong tensor into a short-lived copy.
using Tensor = nb::ndarray<nb::device::cpu>;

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

// Null for None.
template <class T = float>
T* vector_of(const Tensor& tensor, int64_t size) {
  if (!tensor.is_valid()) return nullptr;
  REQUIRE(tensor.dtype() == nb::dtype<T>());
  REQUIRE(tensor.ndim() == 1 && static_cast<int64_t>(tensor.size()) == size &&
          (size < 2 || tensor.stride(0) == 1));
  return static_cast<T*>(tensor.data());
}

inline Storage float_storage(const Tensor& tensor) {
  const auto code = static_cast<nb::dlpack::dtype_code>(tensor.dtype().code);
  if (code == nb::dlpack::dtype_code::Bfloat) return Storage::kBFloat16;
  REQUIRE(code == nb::dlpack::dtype_code::Float && tensor.dtype().bits <= 32);
  return tensor.dtype().bits == 32 ? Storage::kFloat32 : Storage::kFloat16;
}

// From [pages, heads, tokens, width], with either of the last two contiguous.
inline Pages pages_of(const Tensor& tensor) {
  REQUIRE(tensor.ndim() == 4 && tensor.shape(2) == kPageTokens);
  const int64_t heads = tensor.shape(1), width = tensor.shape(3);
  const bool token_minor = tensor.stride(2) == 1;
  REQUIRE(token_minor ? tensor.stride(3) == kPageTokens : tensor.stride(3) == 1 && tensor.stride(2) == width);
  REQUIRE(heads == 1 || tensor.stride(1) == width * kPageTokens);
  return {tensor.data(), float_storage(tensor), tensor.stride(0), heads, width, token_minor};
}

}  // namespace daybreak
