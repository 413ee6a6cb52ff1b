// The plans that were used last. The GIL guards the cache, so it is never left half changed while
// Python code can run, as it can whenever a plan is released.
#include <list>
#include <unordered_map>

#include "core/parallel.h"
#include "python/plan.h"

namespace fusion {
namespace {

struct Hash {
  size_t operator()(const Dims& dims) const {
    uint64_t hash = 0;
    for (Index value : dims) hash = hash * 31 + static_cast<uint64_t>(value);
    return hash;
  }
};

class PlanCache {
 public:
  PlanCache(Index max_plans, Index max_bytes) : max_plans_(max_plans), max_bytes_(max_bytes) {
    require(max_plans >= 0 && max_bytes >= 0, "the limits of a cache cannot be negative");
  }
  PlanCache(const PlanCache&) = delete;

  size_t size() const { return entries_.size(); }
  nb::object last() const { return entries_.empty() ? nb::none() : entries_.front().plan; }

  // The threads that a plan for this thread may use now.
  int team() const { return uses_openmp_ && openmp_stalls() ? 1 : team_limit(); }

  void add(nb::pointer_and_handle<Plan> plan, const nb::tuple& key, Index bytes, nb::handle team) {
    require(bytes >= 0 && bytes <= kMaxCount, "a plan's size is negative or too large");
    const Dims& name = name_of(plan.p->signature(), key, team);
    Entries released, added{{name, nb::borrow(plan.h), bytes}};
    uses_openmp_ |= plan.p->uses_openmp();
    if (const auto old = index_.find(name_); old != index_.end()) evict(old->second, released);
    index_.emplace(name_, added.begin());
    entries_.splice(entries_.begin(), added);
    bytes_ += bytes;
    while (size() > 1 && (std::ssize(entries_) > max_plans_ || bytes_ > max_bytes_)) {
      evict(std::prev(entries_.end()), released);
    }
  }

  nb::object look_up(Inputs& inputs, nb::handle tensors, const nb::tuple& key) {
    if (!inputs.read(tensors)) return nb::none();
    const Dims& name = name_of(inputs.signature(), key);
    if (entries_.empty() || entries_.front().name != name) {
      const auto found = index_.find(name);
      if (found == index_.end()) return nb::none();
      entries_.splice(entries_.begin(), entries_, found->second);
    }
    return last();
  }

  nb::object find(nb::handle tensors, const nb::tuple& key) {
    const BorrowedInputs inputs;
    return look_up(*inputs, tensors, key);
  }

  nb::object run(nb::handle tensors, const nb::tuple& key, nb::handle as_torch) {
    const BorrowedInputs inputs;
    const nb::object plan = look_up(*inputs, tensors, key);
    if (plan.is_none()) return plan;
    return nb::inst_ptr<Plan>(plan)->run(
        *inputs, as_torch.is_none() ? inputs->any_torch() : read<bool>(as_torch));
  }

  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const Entry& entry : nb::inst_ptr<PlanCache>(self)->entries_) Py_VISIT(entry.plan.ptr());
    return 0;
  }

 private:
  struct Entry {
    Dims name;
    nb::object plan;
    Index bytes;
  };
  using Entries = std::list<Entry>;

  const Dims& name_of(const Dims& signature, const nb::tuple& key, nb::handle given = nb::none()) {
    // Reading an integer of another type can run Python code, and so another call, in between.
    Dims name = std::move(name_);
    name = signature;
    for (nb::handle item : key) name.push_back(read<Index>(item));
    name.push_back(key.size());
    name.push_back(given.is_none() ? team() : read<int>(given));
    return name_ = std::move(name);
  }

  void evict(Entries::iterator entry, Entries& released) {
    bytes_ -= entry->bytes;
    index_.erase(entry->name);
    released.splice(released.end(), entries_, entry);
  }

  const Index max_plans_, max_bytes_;
  Index bytes_ = 0;
  Entries entries_;  // from the latest
  std::unordered_map<Dims, Entries::iterator, Hash> index_;
  Dims name_;  // kept for its capacity
  bool uses_openmp_ = false;
};

// The segments of a program that counts a mask's elements, and goes on with plans for that count.
class Chain {
 public:
  // A stage is its cache, a function that makes a plan which that lacks, and the numbers of the
  // values that it reads. The values are the call's inputs, and then each stage's results. All but
  // the last stage give their count last.
  explicit Chain(nb::handle stages)
      : stages_(read<std::vector<std::tuple<nb::object, nb::object, std::vector<int>>>>(stages)) {
    for (const auto& stage : stages_) nb::cast<PlanCache&>(std::get<0>(stage));
  }

  nb::object run(nb::handle tensors) const {
    nb::list values(tensors), sizes;
    nb::object results = nb::none();
    bool as_torch = false;
    for (const auto& stage : stages_) {
      const auto& [cache, make, reads] = stage;
      const bool is_first = &stage == &stages_.front(), is_last = &stage == &stages_.back();
      nb::list given;
      for (int value : reads) given.append(values[value]);
      const BorrowedInputs inputs;
      const nb::tuple key = items_of(sizes);
      nb::object found = nb::inst_ptr<PlanCache>(cache)->look_up(*inputs, given, key);
      // Only a plan of the first stage shows that the inputs' dtypes and shapes were checked.
      if (found.is_none() && !is_first) found = make(given, key);
      if (found.is_none()) return found;
      Plan& plan = nb::cast<Plan&>(found);
      if (inputs->signature() != plan.signature()) return nb::none();
      if (is_first) {
        as_torch = inputs->any_torch();
        for (Index size : plan.sizes) sizes.append(size);
      }
      results = plan.run(*inputs, is_last && as_torch);
      values.extend(results);
      if (!is_last) sizes.append(nb::int_(values[values.size() - 1]));
    }
    return results;
  }

 private:
  std::vector<std::tuple<nb::object, nb::object, std::vector<int>>> stages_;
};

}  // namespace

void bind_plan_cache(nb::module_& module) {
  // A cycle through the cache passes through a plan's notes too, and is broken there.
  static const PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(PlanCache::traverse)}, {0, nullptr}};
  nb::class_<PlanCache>(module, "PlanCache", nb::type_slots(slots))
      .def(nb::init<Index, Index>(), nb::arg("max_plans"), nb::arg("max_bytes"))
      .def("__len__", &PlanCache::size)
      .def("add", &PlanCache::add, nb::arg("plan"), nb::arg("key"), nb::arg("nbytes"),
           nb::arg("team") = nb::none())
      .def("team", &PlanCache::team)
      .def("find", &PlanCache::find, nb::arg("tensors"), nb::arg("key"))
      .def("run", &PlanCache::run, nb::arg("tensors"), nb::arg("key") = nb::tuple(),
           nb::arg("as_torch") = nb::none())
      .def_prop_ro("last", &PlanCache::last);
  nb::class_<Chain>(module, "Chain")
      .def(nb::init<nb::handle>(), nb::arg("stages"))
      .def("run", &Chain::run, nb::arg("tensors"));
}

}  // namespace fusion
