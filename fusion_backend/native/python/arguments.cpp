#include "python/arguments.h"

#include <utility>

namespace fusion {

nb::tuple items_of(nb::handle sequence) {
  if (PyTuple_Check(sequence.ptr())) return nb::borrow<nb::tuple>(sequence);
  PyObject* items = PySequence_Tuple(sequence.ptr());
  if (!items) nb::raise_python_error();
  return nb::steal<nb::tuple>(items);
}

nb::tuple items_of(nb::handle sequence, size_t count) {
  nb::tuple items = items_of(sequence);
  if (items.size() != count) {
    reject("expected " + std::to_string(count) + " items in " + nb::repr(sequence).c_str());
  }
  return items;
}

template <>
bool read(nb::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) nb::raise_python_error();
  return truth;
}

Index SizeScope::value_of(const Size& size) {
  has_read_any_ = true;
  return values_ ? values_->at(size.number) : size.traced;
}

template <>
Index read(nb::handle value) {
  if (!PyLong_CheckExact(value.ptr()) && SizeScope::current && nb::isinstance<Size>(value)) {
    return SizeScope::current->value_of(*nb::inst_ptr<Size>(value));
  }
  int overflow = 0;
  const Index result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (result == -1 && PyErr_Occurred()) nb::raise_python_error();
  require(!overflow, "an integer does not fit in 64 bits");
  return result;
}

template <>
int read(nb::handle value) {
  const Index result = read<Index>(value);
  require(std::in_range<int>(result), "an integer does not fit in 32 bits");
  return static_cast<int>(result);
}

template <>
double read(nb::handle value) {
  const double result = PyFloat_AsDouble(value.ptr());
  if (result == -1 && PyErr_Occurred()) nb::raise_python_error();
  return result;
}

template <>
float read(nb::handle value) {
  return static_cast<float>(read<double>(value));
}

template <>
Number read(nb::handle value) {
  if (PyIndex_Check(value.ptr())) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    if (integer == -1 && PyErr_Occurred()) nb::raise_python_error();
    if (!overflow) return integer;
  }
  return read<double>(value);
}

template <>
std::string read(nb::handle value) {
  if (!PyUnicode_Check(value.ptr())) {
    nb::raise_type_error("expected a str, not %s", Py_TYPE(value.ptr())->tp_name);
  }
  const char* text = PyUnicode_AsUTF8(value.ptr());
  if (!text) nb::raise_python_error();
  return text;
}

template <>
DType read(nb::handle value) {
  return dtype_named(read<std::string>(value));
}

template <>
Op read(nb::handle value) {
  return op_named(read<std::string>(value));
}

template <>
Operand read(nb::handle value) {
  Operand operand = read_record<Operand, int, Index, DType, Dims, Dims>(value);
  operand.validate();
  return operand;
}

template <>
Instruction read(nb::handle value) {
  return read_record<Instruction, Op, DType, std::vector<int>, std::vector<Number>>(value);
}

template <>
nb::object read(nb::handle value) {
  return nb::borrow(value);
}

}  // namespace fusion
