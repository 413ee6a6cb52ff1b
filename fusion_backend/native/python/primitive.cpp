// A oneDNN primitive as a step. Python loads the library and makes the primitive.
#include <stdexcept>

#include "core/parallel.h"
#include "python/bindings.h"

namespace fusion {
namespace {

struct ExecArgument {
  int role;
  void* memory;
};

// The little of oneDNN's C API that running a primitive takes. A status of 0 is success.
struct OneDnn {
  size_t (*memory_desc_get_size)(void* descriptor);
  int (*memory_create)(void** memory, void* descriptor, void* engine, void* data);
  int (*memory_set_data_handle)(void* memory, void* data);
  int (*memory_destroy)(void* memory);
  int (*stream_create)(void** stream, void* engine, unsigned flags);
  int (*stream_destroy)(void* stream);
  int (*primitive_execute)(void* primitive, void* stream, int count, const ExecArgument* arguments);
  void* engine;

  template <class Visit>
  void for_each_function(const Visit& visit) {
    visit("dnnl_memory_desc_get_size", memory_desc_get_size);
    visit("dnnl_memory_create", memory_create);
    visit("dnnl_memory_set_data_handle", memory_set_data_handle);
    visit("dnnl_memory_destroy", memory_destroy);
    visit("dnnl_stream_create", stream_create);
    visit("dnnl_stream_destroy", stream_destroy);
    visit("dnnl_primitive_execute", primitive_execute);
  }
};

constexpr int kScratchpadRole = 80, kOutOfMemory = 1;
constexpr unsigned kInOrder = 1;

std::optional<OneDnn> bound;

void* address(Index value) {
  require(value != 0, "a oneDNN handle is null");
  return reinterpret_cast<void*>(value);
}

// oneDNN counts a whole stride for the last row too, though it touches only the row itself.
Index bytes_spanned(const Operand& operand) {
  Index elements = operand.extent();
  for (int axis = 0; axis < operand.rank() && elements > 0; ++axis) {
    elements = std::max(elements, operand.shape[axis] * operand.strides[axis]);
  }
  return elements * size_of(operand.dtype);
}

// oneDNN divides its work when a primitive is made, and the share of a thread that does not come is
// left undone. Both settings belong to the calling thread, so no other thread sees them change.
class ExactTeam {
 public:
  explicit ExactTeam(int count) : count_(count) {
    if (count_ != count_before_) omp_set_num_threads(count_);
    if (was_dynamic_) omp_set_dynamic(false);
  }
  ~ExactTeam() {
    if (count_ != count_before_) omp_set_num_threads(count_before_);
    if (was_dynamic_) omp_set_dynamic(true);
  }

 private:
  const int count_, count_before_ = omp_get_max_threads();
  const bool was_dynamic_ = omp_get_dynamic();
};

class Primitive : public Step {
 public:
  using Arguments = std::vector<std::tuple<int, Index, Operand, bool>>;
  using Scratchpad = std::optional<std::pair<Index, Index>>;

  Primitive(const OneDnn& api, Index handle, const Arguments& arguments,
            const Scratchpad& scratchpad, std::string kernel, nb::object owner, int threads)
      : Step(std::move(kernel), threads),
        api_(api),
        handle_(address(handle)),
        owner_(std::move(owner)) {
    for (const auto& [role, descriptor, operand, written] : arguments) {
      add(role, descriptor, bytes_spanned(operand), written ? writes(operand) : reads(operand));
    }
    if (scratchpad && scratchpad->second != 0) {
      reserve_scratch(0, scratchpad->second);
      add(kScratchpadRole, scratchpad->first, scratchpad->second, std::nullopt);
    }
  }

  int openmp_threads() const override { return threads_; }

  std::unique_ptr<StepState> make_state() const override {
    auto state = std::make_unique<State>(api_);
    check(api_.stream_create(&state->stream, api_.engine, kInOrder));
    state->arguments.reserve(bindings_.size());
    for (const Binding& binding : bindings_) {
      void* memory = nullptr;
      check(api_.memory_create(&memory, binding.descriptor, api_.engine, nullptr));
      state->arguments.push_back({binding.role, memory});
    }
    return state;
  }

  void run(const Frame& frame) const override {
    const State& state = static_cast<const State&>(*frame.state);
    const ExactTeam team(threads_);
    for (size_t i = 0; i < bindings_.size(); ++i) {
      std::byte* data = bindings_[i].window ? frame.data(bindings_[i].window) : frame.scratch;
      check(api_.memory_set_data_handle(state.arguments[i].memory, data));
    }
    check(api_.primitive_execute(handle_, state.stream, static_cast<int>(bindings_.size()),
                                 state.arguments.data()));
  }

 private:
  struct Binding {
    int role;
    void* descriptor;
    std::optional<Operand> window;  // none for the scratchpad
  };

  struct State : StepState {
    explicit State(const OneDnn& api) : api(api) {}
    ~State() override {
      for (const ExecArgument& argument : arguments) api.memory_destroy(argument.memory);
      if (stream) api.stream_destroy(stream);
    }
    const OneDnn& api;
    void* stream = nullptr;
    std::vector<ExecArgument> arguments;
  };

  void add(int role, Index descriptor, Index room, std::optional<Operand> window) {
    const size_t needed = api_.memory_desc_get_size(address(descriptor));
    if (needed > static_cast<size_t>(room)) {
      reject("argument " + std::to_string(role) + " of " + kernel() + " needs " +
             std::to_string(needed) + " bytes, but has " + std::to_string(room));
    }
    bindings_.push_back({role, address(descriptor), std::move(window)});
  }

  void check(int status) const {
    if (status == kOutOfMemory) throw std::bad_alloc();
    if (status != 0) {
      throw std::runtime_error("oneDNN failed with status " + std::to_string(status) + " in " +
                               kernel());
    }
  }

  OneDnn api_;
  void* handle_;
  nb::object owner_;
  std::vector<Binding> bindings_;
};

void bind_onednn(nb::handle functions, nb::handle engine) {
  OneDnn api{};
  api.for_each_function([&]<class Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(address(read<Index>(functions[name])));
  });
  api.engine = address(read<Index>(engine));
  bound = api;
}

SharedStep primitive(nb::handle handle, nb::handle arguments, nb::handle scratchpad,
                     nb::handle kernel, nb::handle owner, int threads) {
  if (!bound) throw std::runtime_error("a primitive needs bind_onednn to be called first");
  return {std::make_shared<Primitive>(*bound, read<Index>(handle),
                                      read<Primitive::Arguments>(arguments),
                                      read<Primitive::Scratchpad>(scratchpad),
                                      read<std::string>(kernel), nb::borrow(owner), threads),
          {}, true};
}

}  // namespace

void bind_primitive(nb::module_& module) {
  nb::list names;
  OneDnn{}.for_each_function([&](const char* name, auto) { names.append(name); });
  module.attr("ONEDNN_FUNCTIONS") = items_of(names);
  module.def("bind_onednn", bind_onednn, nb::arg("functions"), nb::arg("engine"));
  module.def("primitive", primitive, nb::arg("handle"), nb::arg("arguments"),
             nb::arg("scratchpad").none(), nb::arg("kernel"), nb::arg("owner").none(),
             nb::arg("threads"));
}

}  // namespace fusion
