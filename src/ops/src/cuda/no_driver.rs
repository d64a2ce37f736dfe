//! Replaces driver/ in a build without CUDA. It finds no card, so nothing can get as far as a launch.

use std::{ffi::c_void, path::Path, time::Duration};

use candle_core::{DType, Device, Error, Result};

use super::{
    card::Card,
    launch::{Argument, Gemm},
};

fn no_cuda<T>() -> Result<T> {
    Err(Error::NotCompiledWithCudaSupport)
}

pub fn cards() -> Result<Vec<Card>> {
    Ok(Vec::new())
}

pub fn driver_version() -> Result<i32> {
    no_cuda()
}

pub fn build_id() -> &'static str {
    ""
}

pub fn free_memory(_: usize) -> Result<u64> {
    no_cuda()
}

pub fn open(_: &Card) -> Result<Device> {
    no_cuda()
}

pub fn set_tf32(_: bool) {}

pub fn keep_memory(_: &Device, _: bool) -> Result<()> {
    Ok(())
}

pub fn kept_memory(_: usize) -> Result<u64> {
    no_cuda()
}

pub fn raw_stream(_: &Device) -> Result<*mut c_void> {
    no_cuda()
}

pub enum Event {}

impl Event {
    pub fn record(_: &Device) -> Result<Self> {
        no_cuda()
    }

    pub fn until(&self, _: &Self) -> Result<Duration> {
        match *self {}
    }
}

pub unsafe fn gemm(_: &Device, _: &Gemm) -> Result<()> {
    no_cuda()
}

pub enum Module {}

impl Module {
    pub fn load(_: &Device, _: DType, _: Option<&Path>) -> Result<Self> {
        no_cuda()
    }

    pub fn tile(&self, _: &'static str) -> Result<[usize; 3]> {
        match *self {}
    }

    pub unsafe fn launch(&self, _: &'static str, _: [usize; 3], _: &[&dyn Argument]) -> Result<()> {
        match *self {}
    }
}
