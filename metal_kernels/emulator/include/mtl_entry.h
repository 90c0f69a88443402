// What the code that translate.py generates calls.
namespace mtl {
// A parameter's type says whether its slot is a buffer's index or a built-in's.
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
template <class T> struct parameter<T&> {
  static T& read(int buffer) { return *parameter<T*>::read(buffer); }
};

template <int... Slot, class... Parameter> void enter(void (*function)(Parameter...)) {
  function(parameter<Parameter>::read(Slot)...);
}

template <class T> MTL_INLINE constexpr const T copy(T x) { return x; }

template <class Variable> threadgroup Variable* threadgroup_variable() {
  static char key;
  return (threadgroup Variable*)ulong(mtl_threadgroup_variable(&key, sizeof(Variable)));
}
}  // namespace mtl
