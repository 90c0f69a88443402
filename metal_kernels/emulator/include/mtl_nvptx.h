// The target that is compiled but never run: NVIDIA machine code, whose instructions lowbit's benchmark counts.
#define device __attribute__((opencl_global_device))
#define threadgroup __local
#define constant const __global
#define thread __private
#define MTL_THREADGROUP_METHOD threadgroup
#define MTL_DEVICE_METHOD

#define MTL_ENTRY extern "C" __kernel
#define MTL_LIBM(name) mtl_opaque
#define MTL_LINE int line = 0
#define MTL_UNCHECKED
#define MTL_INLINE __attribute__((always_inline))

// Every libm function counts as one special-function instruction.
template <class... Rest> float mtl_opaque(float x, Rest... rest) { return __nvvm_ex2_approx_ftz_f((x + ... + rest)); }

inline void* mtl_buffer(int index) {
  unsigned long address;
  asm("{ .reg .b64 t; mov.u64 t, mtl_buffers; ld.const.u64 %0, [t + %1]; }" : "=l"(address) : "n"(8 * index));
  return (void*)address;
}
asm(".visible .const .align 8 .b64 mtl_buffers[31];");
asm(".extern .shared .align 16 .b8 mtl_arguments[];");

inline void* mtl_threadgroup_argument(int) {
  unsigned long address;
  asm("mov.u64 %0, mtl_arguments;" : "=l"(address));
  return (void*)address;
}

template <class Variable> void* mtl_threadgroup_storage() {
  unsigned long address;
  asm volatile("{ .shared .align 16 .b8 v%=[%1]; mov.u64 %0, v%=; }" : "=l"(address) : "n"(sizeof(Variable)));
  return (void*)address;
}

#define MTL_REGISTER(name) __nvvm_read_ptx_sreg_##name()
#define MTL_AXIS(name) \
  unsigned(axis == 0 ? MTL_REGISTER(name##_x) : axis == 1 ? MTL_REGISTER(name##_y) : MTL_REGISTER(name##_z))

inline unsigned mtl_lane() { return MTL_REGISTER(laneid); }

// In the order of BUILTINS in signature.py.
inline unsigned mtl_builtin(int index, int axis) {
  const unsigned width = MTL_REGISTER(ntid_x), height = MTL_REGISTER(ntid_y), depth = MTL_REGISTER(ntid_z);
  const unsigned flat = MTL_REGISTER(tid_x) + width * (MTL_REGISTER(tid_y) + height * MTL_REGISTER(tid_z));
  const unsigned in_group = MTL_AXIS(tid), group = MTL_AXIS(ctaid), size = MTL_AXIS(ntid), groups = MTL_AXIS(nctaid);
  const unsigned values[] = {group * size + in_group, in_group, group, groups * size, size, size, groups,
                             flat, mtl_lane(), flat / 32, (width * height * depth + 31) / 32, 32, flat % 4, flat / 4};
  return values[index];
}

inline void mtl_barrier(int, bool whole_group, int) { whole_group ? __syncthreads() : __nvvm_bar_warp_sync(~0u); }
inline void mtl_check_atomic(unsigned long, unsigned long, bool) {}

template <class T> struct mtl_lanes {
  T mine;

  mtl_lanes(T mine, int, bool = false) : mine(mine) {}
  unsigned active() const { return ~0u; }
  T of(unsigned lane) const {
    union { T value; int words[(sizeof(T) + 3) / 4]; } both = {mine};
    for (int& word : both.words) word = __nvvm_shfl_sync_idx_i32(~0u, word, lane, 31);
    return both.value;
  }
  template <class Combine> T reduce(Combine combine) const {
    T all = mine;
    for (unsigned step = 1; step < 32; step *= 2) all = combine(all, mtl_lanes(all, 0).of(mtl_lane() ^ step));
    return all;
  }
};
