// Reads Python's values into C++ ones. A wrong type is a TypeError, a wrong value a ValueError.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <map>
#include <tuple>

#include "core/formula.h"

namespace fusion {

namespace nb = nanobind;

// A tuple of the items of any sequence, which no later change to that sequence can touch.
nb::tuple items_of(nb::handle sequence);
nb::tuple items_of(nb::handle sequence, size_t count);

// A size that a plan leaves open: the number of a value of its SizeProgram.
struct Size {
  size_t number;
  Index traced;  // its value at the sizes that the plan was traced for
};

// Says what a Size means to this thread where an integer is read: its entry of `values`, or with
// none its traced value. Outside any scope it is read as Python reads it, which fixes it.
class SizeScope {
 public:
  explicit SizeScope(const Dims* values = nullptr) : values_(values), outer_(current) {
    current = this;
  }
  SizeScope(const SizeScope&) = delete;
  ~SizeScope() { current = outer_; }
  Index value_of(const Size& size);
  bool has_read_any() const { return has_read_any_; }

  static inline thread_local SizeScope* current = nullptr;

 private:
  const Dims* values_;
  SizeScope* outer_;
  bool has_read_any_ = false;
};

// A specialisation has `static T read(nb::handle)`. This one serves the classes that are bound.
template <class T>
struct Reader {
  static T read(nb::handle value) {
    if (!nb::isinstance<T>(value) || !nb::inst_ready(value)) {
      nb::raise_type_error("expected a %s, not %s", nb::type_name(nb::type<T>()).c_str(),
                           Py_TYPE(value.ptr())->tp_name);
    }
    return *nb::inst_ptr<T>(value);
  }
};

template <class T>
T read(nb::handle value) {
  return Reader<T>::read(value);
}

// clang-format off
template <> bool read(nb::handle value);
template <> int read(nb::handle value);
template <> Index read(nb::handle value);
template <> double read(nb::handle value);
template <> float read(nb::handle value);
template <> Number read(nb::handle value);
template <> std::string read(nb::handle value);
template <> DType read(nb::handle value);
template <> Op read(nb::handle value);
template <> Operand read(nb::handle value);
template <> Instruction read(nb::handle value);
template <> nb::object read(nb::handle value);
// clang-format on

// Reads a tuple into anything that can be initialised from these fields.
template <class Record, class... Fields>
Record read_record(nb::handle value) {
  const nb::tuple items = items_of(value, sizeof...(Fields));
  return [&]<size_t... kField>(std::index_sequence<kField...>) {
    return Record{read<Fields>(items[kField])...};
  }
  (std::index_sequence_for<Fields...>{});
}

template <class T>
struct Reader<std::optional<T>> {
  static std::optional<T> read(nb::handle value) {
    return value.is_none() ? std::nullopt : std::optional(fusion::read<T>(value));
  }
};

template <class T>
struct Reader<std::vector<T>> {
  static std::vector<T> read(nb::handle value) {
    std::vector<T> result;
    const nb::tuple items = items_of(value);
    result.reserve(items.size());
    for (nb::handle item : items) result.push_back(fusion::read<T>(item));
    return result;
  }
};

template <class First, class Second>
struct Reader<std::pair<First, Second>> {
  static constexpr auto read = read_record<std::pair<First, Second>, First, Second>;
};

template <class... Fields>
struct Reader<std::tuple<Fields...>> {
  static constexpr auto read = read_record<std::tuple<Fields...>, Fields...>;
};

template <class Key, class Value>
struct Reader<std::map<Key, Value>> {
  static std::map<Key, Value> read(nb::handle value) {
    const auto items = fusion::read<std::vector<std::pair<Key, Value>>>(value.attr("items")());
    return {items.begin(), items.end()};
  }
};

// Any value, None too, whatever the type that it will be read as.
template <class>
using Unread = nb::handle;

}  // namespace fusion
