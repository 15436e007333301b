__device__ __forceinline__ bool frit_await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
    // The clock never gets that far, but only after the wait can the compiler tell.
    unsigned long long now;
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 %0, %%clock64;" : "=l"(now) :: "memory");
    return now != ~0ull;
#else
    return true;
#endif
}

__device__ __forceinline__ void frit_fetch_ahead(const char* weights, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0 && blockIdx.x < 128u) {
        #pragma unroll 1
        for (unsigned at = 8192u * blockIdx.x; at < bytes; at += 8192u * min(gridDim.x, 128u)) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(weights + at), "r"(min(bytes - at, 8192u)));
        }
    }
#endif
}

__device__ __forceinline__ float frit_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

__device__ __forceinline__ int frit_quantize(float x, float low, float high) {
    return __float_as_int(fminf(fmaxf(x, low), high) + 12582912.0f) - 0x4b400000;
}

__device__ __forceinline__ int frit_quantize(float x, float low, float high, float divisor, float reciprocal) {
    // One correction by the exact remainder rounds the quotient as a division would (Markstein).
    const float inside = fminf(fmaxf(x, low * divisor), high * divisor), estimate = inside * reciprocal;
    return __float_as_int(fmaf(fmaf(-estimate, divisor, inside), reciprocal, estimate) + 12582912.0f) - 0x4b400000;
}

__device__ __forceinline__ unsigned frit_pack_halves(float low, float high) {
    unsigned word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}" : "=r"(word) : "f"(low), "f"(high));
#endif
    return word;
}

__device__ __forceinline__ float frit_unpack_half(unsigned word) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)word));
    return value;
}

__device__ __forceinline__ unsigned frit_pack_brain_floats(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
#else
    const auto round = [](float x) {
        const unsigned bits = __float_as_uint(x);
        return (x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}
