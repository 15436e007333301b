//! Lists the adapters, and says what each can do.

use frit_gpu::{Capabilities, DeviceInfo, Language};
use frit_ir::{Result, ensure};
use wgpu::{Adapter, Backend, Backends, CooperativeMatrixProperties, CooperativeScalarType, DeviceType, Features};

use crate::memory::dedicated_bytes;

/// The optional features that kernels use, and those that benchmarks do: hand-written MSL, and the device's clock.
pub const FEATURES: Features = Features::SHADER_INT64
    .union(Features::SUBGROUP)
    .union(Features::PASSTHROUGH_SHADERS)
    .union(Features::TIMESTAMP_QUERY);

/// What kernels on cooperative matrices use.
pub const COOPERATIVE: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP)
    .union(Features::PASSTHROUGH_SHADERS);

/// wgpu calls the feature experimental, so it is used only with the vendor whose driver the kernels have run on.
fn has_cooperative_matrices(adapter: &Adapter) -> bool {
    const NVIDIA: u32 = 0x10de;
    let (info, types) = (adapter.get_info(), (CooperativeScalarType::F16, CooperativeScalarType::F32));
    let suits = |own: &CooperativeMatrixProperties| {
        [own.m_size, own.n_size, own.k_size] == [16; 3] && (own.ab_type, own.cr_type) == types
    };
    (info.vendor, info.backend, info.subgroup_min_size, info.subgroup_max_size) == (NVIDIA, Backend::Vulkan, 32, 32)
        && adapter.features().contains(COOPERATIVE)
        && adapter.cooperative_matrix_properties().iter().any(suits)
}

/// The adapters that can run Frit's kernels: discrete GPUs first, and software last.
pub fn adapters() -> Result<Vec<Adapter>> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // A debug build would otherwise turn validation layers on. The `WGPU_*` variables still can.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(Backends::PRIMARY));
    adapters.retain(|adapter| describe(adapter).capabilities.threads >= 256);
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    ensure!(
        !adapters.is_empty(),
        Device,
        "wgpu found no Vulkan, Metal or DirectX 12 adapter: install the GPU's driver (on Linux also the Vulkan loader, \
         libvulkan1), or use the cpu device"
    );
    Ok(adapters)
}

/// The devices, in the order of their numbers.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(adapters()?.iter().map(describe).collect())
}

pub fn describe(adapter: &Adapter) -> DeviceInfo {
    let (info, limits, features) = (adapter.get_info(), adapter.limits(), adapter.features());
    let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX) / 16 * 16;
    let capabilities = Capabilities {
        // wgpu does not tell.
        multiprocessors: match info.device_type {
            DeviceType::DiscreteGpu => 96,
            DeviceType::Cpu => 2,
            _ => 24,
        },
        subgroup: if features.contains(Features::SUBGROUP) { 1 << info.subgroup_min_size.max(1).ilog2() } else { 1 },
        threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize,
        shared_bytes: limits.max_compute_workgroup_storage_size as usize,
        // The launch's uniform takes one place.
        buffers: (limits.max_storage_buffers_per_shader_stage as usize)
            .min((limits.max_buffers_and_acceleration_structures_per_shader_stage as usize).saturating_sub(1)),
        range_bytes: size(limits.max_storage_buffer_binding_size),
        allocation_bytes: size(limits.max_buffer_size),
        int64: features.contains(Features::SHADER_INT64),
        cooperative_matrices: has_cooperative_matrices(adapter),
        ..Capabilities::typical(Language::Wgsl)
    };
    let kind = if info.device_type == DeviceType::Cpu { ", in software on the CPU" } else { "" };
    let api = format!("{:?} ({}){kind}", info.backend, format!("{} {}", info.driver, info.driver_info).trim());
    // This keeps autotuning's choices on disk. The platforms have their own caches of compiled pipelines.
    let identity = Some(format!("{} ({:x}:{:x}), {api}", info.name, info.vendor, info.device));
    DeviceInfo { name: info.name, api, memory_bytes: dedicated_bytes(adapter), identity, capabilities }
}
