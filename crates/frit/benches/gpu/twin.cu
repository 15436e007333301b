// Where it can, a launch starts before the last one has ended, as those of generated kernels do.
__device__ __forceinline__ void frit_await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ float formula(float a, float b) {
    return FORMULA;
}

extern "C" __global__ void __launch_bounds__(256) frit_kernel(float4* lefts, const float4* rights, unsigned count) {
    const unsigned at = blockIdx.x * 256 + threadIdx.x;
    frit_await_earlier_launches();
    if (at < count) {
        const float4 a = lefts[at], b = rights[at];
        lefts[at] = make_float4(formula(a.x, b.x), formula(a.y, b.y), formula(a.z, b.z), formula(a.w, b.w));
    }
}
