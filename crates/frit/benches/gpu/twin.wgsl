struct Launch { groups: u32, count: u32 }

@group(0) @binding(0) var<uniform> launch: Launch;
@group(0) @binding(1) var<storage, read_write> lefts: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> rights: array<vec4f>;

@compute @workgroup_size(256)
fn frit_kernel(@builtin(global_invocation_id) id: vec3u) {
    if (id.x < launch.count) {
        let a = lefts[id.x];
        let b = rights[id.x];
        lefts[id.x] = FORMULA;
    }
}
