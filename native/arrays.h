// numpy's arrays, as arguments of the bindings.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace nextok {

template <class T, size_t Dimensions = 1>
using Array =
    nanobind::ndarray<T, nanobind::ndim<Dimensions>, nanobind::c_contig, nanobind::device::cpu>;

// One that the call writes to, so it is never converted. It comes by the buffer protocol: DLPack
// raises an error in numpy before 2.1, and a Ctrl-C just then would be discarded along with it.
template <class T, size_t Dimensions = 1>
struct Writable : Array<T, Dimensions> {};

}  // namespace nextok

template <class T, size_t Dimensions>
struct nanobind::detail::type_caster<nextok::Writable<T, Dimensions>> {
  using Array = nextok::Array<T, Dimensions>;
  using Writable = nextok::Writable<T, Dimensions>;
  NB_TYPE_CASTER(Writable, make_caster<Array>::Name)

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    object view = steal(PyMemoryView_FromObject(source.ptr()));
    if (!view.is_valid()) PyErr_Clear();
    return view.is_valid() && try_cast(view, static_cast<Array&>(value), false);
  }
};
