// The native half of userbuffers/plan.py: while a plan is being built, a launcher adds itself to it and does not run.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <tuple>
#include <type_traits>
#include <vector>

#include "common/types.h"

namespace distfp8::plan {

namespace py = pybind11;

// A buffer's address names a slot and an offset, under a bit that no real address, seed or deadline has.
constexpr int kOffsetBits = 48;
constexpr Address kInSlot = Address(1) << 63;

// The `Builder` of this thread, or None.
inline py::object builder() {
  static py::handle variable;  // filled under the GIL, and never freed
  if (!variable) variable = py::object(py::module_::import("userbuffers.plan").attr("building")).release();
  PyObject* value;
  if (PyContextVar_Get(variable.ptr(), Py_None, &value) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(value);
}

// A launcher with its arguments. The GIL is held from filling in their addresses until it returns.
class Launch {
 public:
  virtual ~Launch() = default;

  void operator()(const Address* slots) {
    for (const Hole& hole : holes_) *hole.field = slots[hole.slot] + hole.offset;
    call();
  }

 protected:
  template <class... Values>
  void find_holes(Values&... values) {
    (find_in(values), ...);
  }

 private:
  struct Hole {
    Address* field;
    size_t slot;
    Address offset;
  };

  struct Anything {
    template <class T>
    operator T() const;
  };

  template <class T, class... Fields>
  static constexpr auto count_fields(int) -> decltype(T{Fields{}..., Anything{}}, int()) {
    return count_fields<T, Fields..., Anything>(0);
  }

  template <class T, class... Fields>
  static constexpr int count_fields(long) {
    return sizeof...(Fields);
  }

  template <class T>
  void find_in(std::vector<T>& values) {
    for (T& value : values) find_in(value);
  }

  void find_in(Address& value) {
    if (!(value & kInSlot)) return;
    holes_.push_back({&value, (value ^ kInSlot) >> kOffsetBits, value % (Address(1) << kOffsetBits)});
  }

  // Every field of a plain struct is visited, so that no launcher has to list its addresses.
  template <class T>
  void find_in(T& value) {
    if constexpr (std::is_aggregate_v<T>) {
      constexpr int count = count_fields<T>(0);
      static_assert(count <= 14);
#define DISTFP8_FIELDS(size, ...) \
  if constexpr (count == size) {  \
    auto& [__VA_ARGS__] = value;  \
    find_holes(__VA_ARGS__);      \
  }
      DISTFP8_FIELDS(1, a)
      DISTFP8_FIELDS(2, a, b)
      DISTFP8_FIELDS(3, a, b, c)
      DISTFP8_FIELDS(4, a, b, c, d)
      DISTFP8_FIELDS(5, a, b, c, d, e)
      DISTFP8_FIELDS(6, a, b, c, d, e, f)
      DISTFP8_FIELDS(7, a, b, c, d, e, f, g)
      DISTFP8_FIELDS(8, a, b, c, d, e, f, g, h)
      DISTFP8_FIELDS(9, a, b, c, d, e, f, g, h, i)
      DISTFP8_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
      DISTFP8_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
      DISTFP8_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
      DISTFP8_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
      DISTFP8_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
#undef DISTFP8_FIELDS
    }
  }

  virtual void call() = 0;

  std::vector<Hole> holes_;
};

template <class... Arguments>
class LaunchOf final : public Launch {
 public:
  LaunchOf(void (*launcher)(Arguments...), Arguments... arguments)
      : launcher_(launcher), arguments_(std::move(arguments)...) {
    std::apply([this](auto&... each) { find_holes(each...); }, arguments_);
  }

 private:
  void call() override { std::apply(launcher_, arguments_); }

  void (*launcher_)(Arguments...);
  std::tuple<Arguments...> arguments_;
};

// For each function that puts work on a stream.
template <class... Arguments>
void def_launcher(py::module_& module, const char* name, void (*launcher)(Arguments...)) {
  module.def(name, [name, launcher](Arguments... arguments) {
    const py::object plan = builder();
    if (plan.is_none()) return launcher(std::move(arguments)...);
    Launch* launch = new LaunchOf<Arguments...>(launcher, std::move(arguments)...);
    const py::capsule step(launch, name, [](void* held) { delete static_cast<Launch*>(held); });
    py::list(plan.attr("steps")).append(step);
  });
}

}  // namespace distfp8::plan
