//! `OrtMemoryInfo`: where some memory is.

use std::ffi::{CStr, CString, c_int};
use std::sync::LazyLock;

use frit_ort_core::{Code, Error, Result};
use ort_sys::{OrtAllocatorType, OrtDeviceMemoryType, OrtMemType, OrtMemoryInfoDeviceType};

use crate::ffi::{Out, handles};

const NVIDIA: u32 = 0x10DE;

#[derive(Clone, PartialEq)]
pub struct MemoryInfo {
    name: CString,
    allocator_type: c_int,
    id: usize,
    memory_type: c_int,
}

handles!(MemoryInfo => OrtMemoryInfo);

pub static CPU: LazyLock<MemoryInfo> = LazyLock::new(|| MemoryInfo::named(c"Cpu", 0));

impl MemoryInfo {
    fn named(name: &CStr, id: usize) -> Self {
        let (allocator_type, memory_type) = (OrtAllocatorType::OrtDeviceAllocator, OrtMemType::OrtMemTypeDefault);
        Self { name: name.to_owned(), allocator_type: allocator_type as c_int, id, memory_type: memory_type as c_int }
    }

    pub fn cuda(number: usize) -> Self {
        Self::named(c"Cuda", number)
    }

    pub fn is_on_host(&self) -> bool {
        [c"Cpu", c"CudaPinned"].contains(&&*self.name)
    }

    /// Itself, if Frit can read and write such memory.
    pub fn usable(&self) -> Result<&Self> {
        let message = || format!("Frit has no memory called {:?}: it has Cpu, Cuda and CudaPinned", self.name);
        let is_usable = self.is_on_host() || self.gpu().is_some();
        is_usable.then_some(self).ok_or_else(|| Error::new(Code::NotImplemented, message()))
    }

    /// The number of its CUDA device. Usable memory with none is the host's.
    pub fn gpu(&self) -> Option<usize> {
        (*self.name == *c"Cuda").then_some(self.id)
    }
}

/// Any name will do until the memory is used, as bindings describe every kind that they know when they start.
pub fn create(name: &CStr, allocator_type: c_int, id: usize, memory_type: c_int) -> Result<Box<MemoryInfo>> {
    Ok(Box::new(MemoryInfo { name: name.to_owned(), allocator_type, id, memory_type }))
}

pub fn create_cpu(allocator_type: c_int, memory_type: c_int) -> Result<Box<MemoryInfo>> {
    create(c"Cpu", allocator_type, 0, memory_type)
}

/// 0 if they are equal, and otherwise -1.
pub fn compare(first: &MemoryInfo, second: &MemoryInfo) -> Result<c_int> {
    Ok(-c_int::from(first != second))
}

pub fn name(info: &MemoryInfo) -> Result<&CStr> {
    Ok(&info.name)
}

pub fn id(info: &MemoryInfo) -> Result<c_int> {
    Ok(info.id as c_int)
}

pub fn memory_type(info: &MemoryInfo) -> Result<c_int> {
    Ok(info.memory_type)
}

pub fn allocator_type(info: &MemoryInfo) -> Result<c_int> {
    Ok(info.allocator_type)
}

pub fn device_type(info: &MemoryInfo, out: Out<OrtMemoryInfoDeviceType>) {
    use OrtMemoryInfoDeviceType::{OrtMemoryInfoDeviceType_CPU, OrtMemoryInfoDeviceType_GPU};
    out.set(if info.is_on_host() { OrtMemoryInfoDeviceType_CPU } else { OrtMemoryInfoDeviceType_GPU } as c_int);
}

pub fn device_memory_type(info: &MemoryInfo) -> OrtDeviceMemoryType {
    match *info.name == *c"CudaPinned" {
        true => OrtDeviceMemoryType::OrtDeviceMemoryType_HOST_ACCESSIBLE,
        false => OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT,
    }
}

pub fn vendor(info: &MemoryInfo) -> u32 {
    if info.name.as_bytes().starts_with(b"Cuda") { NVIDIA } else { 0 }
}
