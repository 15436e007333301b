#include <metal_stdlib>
using namespace metal;

struct Launch { uint groups; uint count; };

kernel void frit_kernel(
    constant Launch& launch [[buffer(0)]],
    device float4* lefts [[buffer(1)]],
    device const float4* rights [[buffer(2)]],
    uint at [[thread_position_in_grid]]
) {
    if (at < launch.count) {
        const float4 a = lefts[at], b = rights[at];
        lefts[at] = FORMULA;
    }
}
