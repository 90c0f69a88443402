// What the code that translate.py generates calls.
namespace mtl {
// A parameter's type says whether its slot is the index of a buffer, of threadgroup memory or of a built-in.
template <class T> struct parameter {
  static T read(int builtin) { return T(mtl_builtin(builtin, 0)); }
};
template <class T, int N> struct parameter<metal::vec<T, N>> {
  using V = metal::vec<T, N>;
  static V read(int builtin) MTL_EACH(V, mtl_builtin(builtin, i))
};
template <class T> struct parameter<T*> {
  static T* read(int buffer) { return (T*)ulong(mtl_buffer(buffer)); }
};
template <class T> struct parameter<threadgroup T*> {
  static threadgroup T* read(int index) { return (threadgroup T*)ulong(mtl_threadgroup_argument(index)); }
};
template <class T> struct parameter<T&> {
  static T& read(int buffer) { return *parameter<T*>::read(buffer); }
};

template <int... Slot, class... Parameter> void enter(void (*function)(Parameter...)) {
  function(parameter<Parameter>::read(Slot)...);
}

template <class T> MTL_INLINE constexpr const T copy(T x) { return x; }

// The 0 in `c ? x : 0`, where x is a T.
template <class T, class Plain = metal::remove_cv_t<__remove_reference_t(T)>> MTL_INLINE constexpr auto zero_beside() {
  return metal::conditional_t<__is_same(Plain, bfloat) || __is_pointer(Plain), Plain, int>();
}

template <class Variable> threadgroup Variable* threadgroup_variable() {
  return (threadgroup Variable*)ulong(mtl_threadgroup_storage<Variable>());
}
}  // namespace mtl

// Reading it is a fault. The address is UNSET_CONSTANT in runtime.h.
#define MTL_UNSET_CONSTANT(T) *(constant T*)64ul
