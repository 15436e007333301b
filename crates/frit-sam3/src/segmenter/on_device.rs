//! Feature maps that stay on a GPU, since sending them there takes longer than a prompt does.

use std::sync::Arc;

use frit::gpu::{DeviceTensor, Gpu};
use frit::{Device, Result, Session, Tensor};

use crate::model::LEVELS;
use crate::{Detections, invalid};

#[derive(Clone)]
pub struct DeviceMaps {
    gpu: Gpu,
    maps: Arc<[DeviceTensor]>,
}

/// Runs the image encoder, if it is on a GPU.
pub fn encode(vision: &mut Session, pixel_values: &Tensor) -> Result<Option<DeviceMaps>> {
    let device @ (Device::Cuda(_) | Device::Wgpu(_)) = vision.program().device() else { return Ok(None) };
    let (gpu, mut maps) = (Gpu::open(device)?, Vec::new());
    vision.run_on_device([("pixel_values", &gpu.upload(pixel_values.view())?)], &mut maps)?;
    Ok(Some(DeviceMaps { gpu, maps: maps.into() }))
}

impl DeviceMaps {
    pub fn device(&self) -> Device {
        self.gpu.device()
    }

    /// Runs a detector that is on the same GPU.
    pub fn detect(&self, detector: &mut Session, prompt: &[(&str, Tensor)], size: [usize; 2]) -> Result<Detections> {
        let uploaded: Vec<_> =
            prompt.iter().map(|(_, tensor)| self.gpu.upload(tensor.view())).collect::<Result<_>>()?;
        let names = prompt.iter().map(|(name, _)| *name).chain(LEVELS);
        let (inputs, mut outputs): (Vec<_>, _) = (names.zip(uploaded.iter().chain(&*self.maps)).collect(), Vec::new());
        detector.run_on_device(inputs, &mut outputs)?;
        let output = |name: &str| {
            let found = detector.program().model().outputs().iter().zip(&outputs).find(|(port, _)| port.name() == name);
            found.ok_or_else(|| invalid(format!("the detector has no output {name:?}")))?.1.download()
        };
        Detections::new(output, size)
    }

    /// The maps as inputs for a detector elsewhere.
    pub fn download(&self) -> Result<Vec<(&'static str, Tensor)>> {
        LEVELS.into_iter().zip(&*self.maps).map(|(name, map)| Ok((name, map.download()?))).collect()
    }
}
