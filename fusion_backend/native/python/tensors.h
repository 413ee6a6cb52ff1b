// Torch tensors and NumPy arrays, in and out. Torch is used where it is loaded, and never imported.
#pragma once

#include <span>

#include "python/arguments.h"

namespace fusion {

// The arguments of one call, which it keeps alive. It reuses its memory from call to call.
class Inputs {
 public:
  struct View {
    nb::object owner;
    std::byte* data;
    DType dtype;
    size_t rank;
    size_t dims_at;  // of its shape in the signature, and of its strides in their list
  };

  // Returns whether all are plain. If not, views() ends before the first that is not.
  bool read(nb::handle tensors);
  void clear();

  const std::vector<View>& views() const { return views_; }
  bool any_torch() const { return any_torch_; }
  // The dtype, rank and shape of each in turn, as append_signature writes them.
  const Dims& signature() const { return signature_; }
  std::span<const Index> shape(const View& view) const {
    return {signature_.data() + view.dims_at, view.rank};
  }
  std::span<const Index> strides(const View& view) const {
    return {strides_.data() + view.dims_at, view.rank};
  }
  bool is_contiguous(const View& view) const;

 private:
  bool read_array(nb::handle array);
  bool read_tensor(nb::handle tensor);
  Index* add(nb::handle owner, void* data, DType dtype, std::span<const Index> shape);

  std::vector<View> views_;
  Dims signature_, strides_;
  bool any_torch_ = false;
};

void append_signature(Dims& signature, DType dtype, std::span<const Index> shape);

// Makes uninitialised, contiguous results of one dtype and shape.
class OutputMaker {
 public:
  OutputMaker(DType dtype, Dims shape);
  // Each sets `data` to the memory of what it returns.
  nb::object make_array(std::byte*& data) const;
  nb::object make_tensor(std::byte*& data) const;

 private:
  DType dtype_;
  Dims shape_;
  Index bytes_;
  nb::tuple numpy_shape_;
};

// An object's memory, held through the buffer protocol.
class HeldBuffer {
 public:
  HeldBuffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, flags) != 0) nb::raise_python_error();
  }
  HeldBuffer(const HeldBuffer&) = delete;
  ~HeldBuffer() { PyBuffer_Release(&buffer_); }
  const Py_buffer* operator->() const { return &buffer_; }
  std::byte* data() const { return static_cast<std::byte*>(buffer_.buf); }

 private:
  Py_buffer buffer_;
};

void load_numpy();

}  // namespace fusion
