#include "python/tensors.h"

#include <algorithm>
#include <cstdlib>

#include "python/dlpack.h"

namespace fusion {
namespace {

// By DType.
constexpr struct {
  dlpack::Type dlpack;
  char numpy;
} kCodes[] = {
    {{dlpack::kFloat, 32, 1}, 'f'}, {{dlpack::kFloat, 64, 1}, 'd'},
    {{dlpack::kFloat, 16, 1}, 'e'}, {{dlpack::kBFloat, 16, 1}, 'H'},
    {{dlpack::kBool, 8, 1}, '?'},   {{dlpack::kUnsigned, 8, 1}, 'B'},
    {{dlpack::kInt, 8, 1}, 'b'},    {{dlpack::kInt, 16, 1}, 'h'},
    {{dlpack::kInt, 32, 1}, 'i'},   {{dlpack::kInt, 64, 1}, 'l'},
};

template <class Matches>
std::optional<DType> find_dtype(const Matches& matches) {
  const auto* found = std::find_if(std::begin(kCodes), std::end(kCodes), matches);
  if (found == std::end(kCodes)) return std::nullopt;
  return static_cast<DType>(found - kCodes);
}

// The handles below hold a reference for good: nothing may release one after Python has ended.
nb::handle keep(nb::object object) { return object.release(); }

struct {
  nb::handle ndarray, empty, dtypes[std::size(kCodes)];
} numpy;

struct Torch {
  nb::handle tensor, parameter, is_neg, to_dlpack, from_dlpack;
  const dlpack::ExchangeApi* api;  // null where tensors have to travel in capsules
};

const dlpack::ExchangeApi* find_exchange_api(nb::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (api && api->version.major != 1) api = api->older;
  return api && api->view && api->import_managed ? api : nullptr;
}

const Torch* loaded_torch() {
  static std::optional<Torch> torch;
  if (torch) return &*torch;
  const nb::object module = nb::borrow(PyDict_GetItemString(PyImport_GetModuleDict(), "torch"));
  // Another thread may be half way through importing it.
  if (!module.is_valid() || !nb::hasattr(module, "to_dlpack")) return nullptr;
  const nb::handle tensor = keep(module.attr("Tensor"));
  torch = Torch{tensor,
                keep(module.attr("nn").attr("Parameter")),
                keep(tensor.attr("is_neg")),
                keep(module.attr("to_dlpack")),
                keep(module.attr("from_dlpack")),
                find_exchange_api(tensor)};
  return &*torch;
}

// An object that cannot show its memory says so with an error, which only means "not plain".
bool not_plain() {
  if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError)) {
    nb::raise_python_error();
  }
  PyErr_Clear();
  return false;
}

bool is_aligned(const void* data, DType dtype) {
  return (reinterpret_cast<uintptr_t>(data) & (size_of(dtype) - 1)) == 0;
}

void write_contiguous_strides(std::span<const Index> shape, Index* strides) {
  Index stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= std::max<Index>(shape[axis], 1)) {
    strides[axis] = stride;
  }
}

// One allocation holds the record, the shape, the strides and the elements.
template <class Managed>
Managed* allocate_managed(DType dtype, const Dims& shape, Index bytes) {
  const Index header = sizeof(Managed) + 2 * shape.size() * sizeof(Index);
  void* memory = std::malloc(header + kCacheLine + bytes);
  if (!memory) throw std::bad_alloc();
  Managed* managed = new (memory) Managed{};
  Index* dims = reinterpret_cast<Index*>(managed + 1);
  std::copy(shape.begin(), shape.end(), dims);
  write_contiguous_strides(shape, dims + shape.size());
  std::byte* data = static_cast<std::byte*>(memory) + header;
  managed->tensor = {.data = data + -reinterpret_cast<uintptr_t>(data) % kCacheLine,
                     .device_type = dlpack::kCpu,
                     .device_id = 0,
                     .rank = static_cast<int32_t>(shape.size()),
                     .type = kCodes[static_cast<int>(dtype)].dlpack,
                     .shape = dims,
                     .strides = dims + shape.size(),
                     .byte_offset = 0};
  managed->deleter = [](Managed* self) { std::free(self); };
  return managed;
}

}  // namespace

void load_numpy() {
  const nb::module_ module = nb::module_::import_("numpy");
  numpy.ndarray = keep(module.attr("ndarray"));
  numpy.empty = keep(module.attr("empty"));
  for (size_t i = 0; i < std::size(kCodes); ++i) {
    numpy.dtypes[i] = keep(module.attr("dtype")(nb::str(&kCodes[i].numpy, 1)));
  }
}

void append_signature(Dims& signature, DType dtype, std::span<const Index> shape) {
  signature.push_back(static_cast<Index>(dtype));
  signature.push_back(shape.size());
  for (Index size : shape) signature.push_back(size);
}

bool Inputs::read(nb::handle tensors) {
  for (nb::handle item : items_of(tensors)) {
    if (!(item.type().is(numpy.ndarray) ? read_array(item) : read_tensor(item))) return false;
  }
  return true;
}

void Inputs::clear() {
  views_.clear();
  signature_.clear();
  any_torch_ = false;
}

// Returns where its strides belong.
Index* Inputs::add(nb::handle owner, void* data, DType dtype, std::span<const Index> shape) {
  append_signature(signature_, dtype, shape);
  if (strides_.size() < signature_.size()) strides_.resize(signature_.size());
  const size_t dims_at = signature_.size() - shape.size();
  views_.push_back(
      {nb::borrow(owner), static_cast<std::byte*>(data), dtype, shape.size(), dims_at});
  return strides_.data() + dims_at;
}

bool Inputs::read_array(nb::handle array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) return not_plain();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  // The format of an array that is unaligned, or in the other byte order, starts with a sign.
  const char code = buffer.format[0] == 'q' ? 'l' : buffer.format[0];
  const auto dtype = find_dtype([&](const auto& codes) { return codes.numpy == code; });
  if (!dtype || buffer.itemsize != size_of(*dtype) || !is_aligned(buffer.buf, *dtype)) return false;
  Index* strides = add(array, buffer.buf, *dtype, {buffer.shape, static_cast<size_t>(buffer.ndim)});
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  return true;
}

bool Inputs::read_tensor(nb::handle tensor) {
  const Torch* torch = loaded_torch();
  if (!torch || !(tensor.type().is(torch->tensor) || tensor.type().is(torch->parameter))) {
    return false;
  }
  // DLPack does not know of a lazy negation, and would show the values without it.
  if (!torch->is_neg(tensor).is(Py_False)) return false;

  dlpack::Tensor view;
  nb::object owner = nb::borrow(tensor);
  if (torch->api) {
    if (torch->api->view(tensor.ptr(), &view) != 0) return not_plain();
  } else {
    owner = nb::steal(PyObject_CallOneArg(torch->to_dlpack.ptr(), tensor.ptr()));
    void* managed = owner.is_valid() ? PyCapsule_GetPointer(owner.ptr(), "dltensor") : nullptr;
    if (!managed) return not_plain();
    view = static_cast<dlpack::Managed*>(managed)->tensor;
  }
  const auto dtype = find_dtype([&](const auto& codes) { return codes.dlpack == view.type; });
  const std::span<const Index> shape(view.shape, view.rank);
  const bool has_memory = view.data || std::ranges::count(shape, 0) > 0;
  std::byte* data = static_cast<std::byte*>(view.data) + view.byte_offset;
  if (view.device_type != dlpack::kCpu || !dtype || !has_memory || !is_aligned(data, *dtype)) {
    return false;
  }
  Index* strides = add(owner, data, *dtype, shape);
  if (view.strides) {
    std::copy_n(view.strides, view.rank, strides);
  } else {
    write_contiguous_strides(shape, strides);
  }
  any_torch_ = true;
  return true;
}

bool Inputs::is_contiguous(const View& view) const {
  const std::span<const Index> sizes = shape(view), steps = strides(view);
  bool contiguous = true;
  Index expected = 1;
  for (size_t axis = view.rank; axis-- > 0; expected *= sizes[axis]) {
    contiguous &= sizes[axis] == 1 || steps[axis] == expected;
  }
  return contiguous || expected == 0;
}

OutputMaker::OutputMaker(DType dtype, Dims shape)
    : dtype_(dtype), shape_(std::move(shape)), bytes_(count_of(shape_) * size_of(dtype)) {
  nb::list sizes;
  for (Index size : shape_) sizes.append(size);
  numpy_shape_ = items_of(sizes);
}

nb::object OutputMaker::make_array(std::byte*& data) const {
  nb::object array = numpy.empty(numpy_shape_, numpy.dtypes[static_cast<int>(dtype_)]);
  data = HeldBuffer(array, PyBUF_WRITABLE).data();
  return array;
}

nb::object OutputMaker::make_tensor(std::byte*& data) const {
  const Torch* torch = loaded_torch();
  require(torch != nullptr, "results cannot be torch's tensors before torch is imported");
  if (torch->api) {
    auto* managed = allocate_managed<dlpack::ManagedVersioned>(dtype_, shape_, bytes_);
    managed->version = torch->api->version;
    data = static_cast<std::byte*>(managed->tensor.data);
    void* tensor = nullptr;
    if (torch->api->import_managed(managed, &tensor) != 0) nb::raise_python_error();
    return nb::steal(static_cast<PyObject*>(tensor));
  }
  auto* managed = allocate_managed<dlpack::Managed>(dtype_, shape_, bytes_);
  data = static_cast<std::byte*>(managed->tensor.data);
  // Whoever takes the tensor renames the capsule, and frees the memory from then on.
  const nb::object capsule = nb::steal(PyCapsule_New(managed, "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor")) std::free(PyCapsule_GetPointer(self, "dltensor"));
  }));
  if (!capsule.is_valid()) {
    std::free(managed);
    nb::raise_python_error();
  }
  return torch->from_dlpack(capsule);
}

}  // namespace fusion
