//! `OrtModelMetadata`: what a model says about itself.

use std::ffi::c_char;
use std::ptr;

use frit::Metadata;
use frit_ort_core::Result;

use crate::allocator::Allocator;
use crate::ffi::{Out, handles};
use crate::session::Session;

handles!(Metadata => OrtModelMetadata);

pub fn of(session: &Session) -> Result<Box<Metadata>> {
    Ok(Box::new(session.core.program().model().metadata().cloned().unwrap_or_default()))
}

pub fn producer(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.producer_name)
}

pub fn graph_name(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.graph_name)
}

pub fn graph_description(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.graph_description)
}

pub fn domain(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.domain)
}

pub fn description(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.description)
}

pub fn version(metadata: &Metadata) -> Result<i64> {
    Ok(metadata.model_version)
}

/// Null if there is no such property.
pub fn property(metadata: &Metadata, allocator: Allocator, key: &str) -> Result<*mut c_char> {
    metadata.custom.get(key).map_or(Ok(ptr::null_mut()), |value| allocator.text(value))
}

/// Gives the number of properties, and puts their keys in `keys`.
pub fn keys(metadata: &Metadata, allocator: Allocator, keys: Out<*mut *mut c_char>) -> Result<i64> {
    keys.set(allocator.texts(metadata.custom.keys().map(String::as_str))?);
    Ok(metadata.custom.len() as i64)
}
