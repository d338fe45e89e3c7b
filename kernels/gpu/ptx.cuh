// Every instruction that the kernels spell in PTX, since NVRTC comes without the toolkit's headers.
// Two 16-bit floats travel in one word, the first in its low half.
#pragma once

namespace ktray {

// From global or shared memory. The address must be aligned to the type.
template <class T>
__device__ inline T read(const void* address) {
  return *static_cast<const T*>(address);
}

__device__ inline unsigned char* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<unsigned char*>(memory);
}

// The same value, whose origin the compiler forgets. It then keeps neither that value's terms in registers nor, out
// of a loop, everything that follows from it.
__device__ inline int settled(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline const unsigned char* settled(const unsigned char* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Asks for the 32 bytes around an address to be brought into the L2 cache.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Opaque to the compiler, which would otherwise work it out again, slowly, at every use.
__device__ inline unsigned shared_address(const void* pointer) {
  unsigned address;
  asm volatile("mov.u32 %0, %1;" : "=r"(address) : "r"((unsigned)__cvta_generic_to_shared(pointer)));
  return address;
}

// Starts to copy 16 aligned bytes to shared memory, or to write zeros there if they are not `present`.
__device__ inline void start_copy(unsigned shared, const void* global, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(present ? 16 : 0)
               : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest kLeft.
template <int kLeft>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

// In a Hopper graph, a kernel declared with `overlaps` starts once every block of the one before has called
// `admit_next` or ended. Until `await_previous` it may write nothing, and read only what no kernel writes. Some
// thread must always wait, or the kernel after it could overtake the one before. Elsewhere both do nothing.
__device__ inline void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// One instruction, where `exp2f` takes several to keep results below 2^-126 from becoming zero.
__device__ inline float power_of_two(float exponent) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
  return value;
}

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned round_to_halves(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline unsigned multiply_halves(unsigned first, unsigned second) {
  unsigned pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(first), "r"(second));
  return pair;
}

__device__ inline unsigned round_to_bfloats(float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// `sum` plus the products of four int8s with four int16s, two in each word.
__device__ inline int add_products(int sum, unsigned bytes, unsigned first, unsigned second) {
  asm("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(first), "r"(bytes));
  asm("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(second), "r"(bytes));
  return sum;
}

// Four 8 x 8 matrices of 16-bit values in shared memory, across a warp. Lane l gives the address of row l % 8 of matrix
// l / 8, and gets row l / 4 of each, at the columns 2 (l % 4) and the next.
__device__ inline void load_matrices(unsigned (&words)[4], unsigned shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared)
               : "memory");
}

__device__ inline void load_matrices_transposed(unsigned (&words)[4], unsigned shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared)
               : "memory");
}

// c (16 x 8) += a (16 x 16) b (16 x 8), across a warp.
__device__ inline void mma_halves(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_bfloats(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace ktray
