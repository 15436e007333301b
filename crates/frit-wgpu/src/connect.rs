//! Opens an adapter's device and its queue.

use std::error::Error;

use wgpu::{Adapter, Device, DeviceDescriptor, Queue};

type Connection = Result<(Device, Queue), Box<dyn Error>>;

pub fn connect(adapter: &Adapter, descriptor: &DeviceDescriptor<'_>) -> Connection {
    #[cfg(not(target_vendor = "apple"))]
    if let Some(connection) = on_compute_queue(adapter, descriptor) {
        return connection;
    }
    Ok(pollster::block_on(adapter.request_device(descriptor))?)
}

/// wgpu takes Vulkan's queue that also draws, where each barrier waits for the graphics stages too. This takes one that only
/// computes, if the adapter has one.
#[cfg(not(target_vendor = "apple"))]
fn on_compute_queue(adapter: &Adapter, descriptor: &DeviceDescriptor<'_>) -> Option<Connection> {
    use wgpu::hal::vulkan::{Api, CreateDeviceCallbackArgs};
    const GRAPHICS: u32 = 1;
    const COMPUTE: u32 = 2;

    // SAFETY: the adapter is not destroyed through this handle.
    let vulkan = unsafe { adapter.as_hal::<Api>() }?;
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: the instance is the one that listed the adapter.
    let families = unsafe { instance.get_physical_device_queue_family_properties(vulkan.raw_physical_device()) };
    let family = families.iter().position(|family| {
        // wgpu has asked the first family whether there is a clock.
        family.queue_flags.as_raw() & (GRAPHICS | COMPUTE) == COMPUTE
            && family.timestamp_valid_bits >= families[0].timestamp_valid_bits
    })?;
    let choose = |settings: CreateDeviceCallbackArgs<'_, '_, '_>| {
        settings.queue_create_infos[0].queue_family_index = family as u32;
    };
    let DeviceDescriptor { required_features: features, required_limits: limits, memory_hints, .. } = descriptor;
    // SAFETY: the features and the limits are the adapter's own. The queue computes and copies, and Frit never draws.
    let opened = unsafe { vulkan.open_with_callback(*features, limits, memory_hints, Some(Box::new(choose))) };
    // SAFETY: the device was just made from this adapter, with these features.
    Some(
        opened.map_err(Box::from).and_then(|opened| Ok(unsafe { adapter.create_device_from_hal(opened, descriptor) }?)),
    )
}
