//! Asks the API under wgpu how much memory an adapter has, which wgpu itself does not tell.

use wgpu::{Adapter, DeviceType, hal};

/// The memory of a discrete GPU. Any other shares the host's.
pub fn dedicated_bytes(adapter: &Adapter) -> Option<usize> {
    if adapter.get_info().device_type != DeviceType::DiscreteGpu {
        return None;
    }
    #[cfg(target_vendor = "apple")]
    let bytes = metal(adapter);
    #[cfg(not(target_vendor = "apple"))]
    let bytes = vulkan(adapter);
    #[cfg(windows)]
    let bytes = bytes.or_else(|| direct_x(adapter));
    bytes.filter(|&bytes| bytes > 0)
}

#[cfg(not(target_vendor = "apple"))]
fn vulkan(adapter: &Adapter) -> Option<usize> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the adapter is only asked for its properties, with the instance that listed it.
    let properties = unsafe {
        let adapter = adapter.as_hal::<hal::api::Vulkan>()?;
        adapter.shared_instance().raw_instance().get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    // A smaller local heap is a window on the largest.
    let local = properties.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    local.map(|heap| heap.size).max()?.try_into().ok()
}

#[cfg(target_vendor = "apple")]
fn metal(adapter: &Adapter) -> Option<usize> {
    use objc2_metal::MTLDevice;
    // SAFETY: the adapter is only asked for a property.
    let adapter = unsafe { adapter.as_hal::<hal::api::Metal>() }?;
    adapter.raw_device().recommendedMaxWorkingSetSize().try_into().ok()
}

#[cfg(windows)]
fn direct_x(adapter: &Adapter) -> Option<usize> {
    // SAFETY: the adapter is only asked for its description.
    let description = unsafe { adapter.as_hal::<hal::api::Dx12>()?.raw_adapter().GetDesc1() };
    Some(description.ok()?.DedicatedVideoMemory)
}
