//! Streams and events, and the calls that put work on a stream.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use graphfuse_sys::*;

use crate::call::{Outcome, list, require};
use crate::capture::refuse_in_capture;
use crate::context::{current, require_primary};
use crate::memory::memory;
use crate::objects::{Captured, Event, Objects, Stream, objects};
use crate::run::{HAS_FAULTED, Job, Program, worker};
use crate::work::{Params, Signal, Work, host};

fn new_stream() -> Stream {
    Stream {
        jobs: worker(),
        last: None,
        captured: None,
    }
}

impl Objects {
    /// The stream that the handle means to this thread now.
    pub fn stream(&mut self, handle: CUstream) -> Outcome<usize> {
        if handle.0.addr() > CU_STREAM_PER_THREAD.0.addr() {
            return self.streams.get(handle.0.addr()).map(|_| handle.0.addr());
        }
        let thread = (handle == CU_STREAM_PER_THREAD).then(|| std::thread::current().id());
        let default = self.defaults.entry((current()?, thread));
        Ok(*default.or_insert_with(|| self.streams.add(new_stream())))
    }

    /// Gives the program's end. Its waits are for the records that were launched before them.
    pub fn launch(
        &mut self,
        stream: usize,
        mut program: Program,
        after: Option<Arc<Signal>>,
    ) -> Outcome<Arc<Signal>> {
        program.each(&mut |step| {
            match step.work {
                Work::Record(event) => {
                    step.signal = Some(
                        self.events
                            .get_mut(event)?
                            .last
                            .insert(Arc::default())
                            .clone(),
                    )
                }
                Work::Wait(event) => step.signal.clone_from(&self.events.get(event)?.last),
                _ => {}
            }
            Ok(())
        })?;
        let (stream, end) = (self.streams.get_mut(stream)?, Arc::<Signal>::default());
        _ = stream.jobs.send(Job {
            after,
            program,
            end: end.clone(),
        });
        stream.last = Some(end.clone());
        if self.pending.len().is_power_of_two() {
            self.pending.retain(|it| it.time().is_none());
        }
        self.pending.push(end.clone());
        Ok(end)
    }

    fn enqueue(&mut self, stream: CUstream, work: Work) -> Outcome {
        let stream = self.stream(stream)?;
        match self.captured(stream)? {
            Some(point) => self.capture(stream, point, work),
            None => self.launch(stream, Program::of(work), None).map(drop),
        }
    }

    fn record(&mut self, event: usize, stream: CUstream, flags: u32) -> Outcome {
        let captured = self.stream(stream).and_then(|it| self.captured(it))?;
        let is_fork = captured.is_some() && flags != CU_EVENT_RECORD_EXTERNAL;
        self.events.get_mut(event)?.captured = captured.filter(|_| is_fork);
        if is_fork {
            Ok(())
        } else {
            self.enqueue(stream, Work::Record(event))
        }
    }

    fn last_of(&mut self, stream: CUstream) -> Outcome<Option<Arc<Signal>>> {
        let stream = self.stream(stream)?;
        if let Some(point) = self.captured(stream)? {
            self.invalidate(point.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)?;
        }
        Ok(self.streams.get(stream)?.last.clone())
    }
}

fn enqueue(stream: CUstream, work: Work) -> Outcome {
    require_primary()?;
    objects().enqueue(stream, work)
}

fn fill(
    dst: u64,
    pitch: usize,
    (value, element_size): (u32, u32),
    [width, height]: [usize; 2],
    stream: CUstream,
) -> Outcome {
    enqueue(
        stream,
        Work::Fill(CUDA_MEMSET_NODE_PARAMS {
            dst,
            pitch,
            value,
            element_size,
            width,
            height,
        }),
    )
}

fn copy(dst_device: u64, src_device: u64, width_in_bytes: usize, stream: CUstream) -> Outcome {
    let copy = CUDA_MEMCPY3D {
        dst_memory_type: CU_MEMORYTYPE_UNIFIED,
        src_memory_type: CU_MEMORYTYPE_UNIFIED,
        dst_device,
        src_device,
        width_in_bytes,
        height: 1,
        depth: 1,
        ..Default::default()
    };
    enqueue(stream, Work::Copy(Params(copy)))
}

fn settle(signal: Option<Arc<Signal>>, waits: bool) -> Outcome {
    refuse_in_capture()?;
    match signal {
        Some(signal) if waits => signal.wait(),
        Some(signal) if signal.time().is_none() => return Err(CUDA_ERROR_NOT_READY),
        _ => {}
    }
    match HAS_FAULTED.load(Ordering::SeqCst) {
        true => Err(CUDA_ERROR_LAUNCH_FAILED),
        false => Ok(()),
    }
}

fn last_record(event: usize) -> Outcome<Option<Arc<Signal>>> {
    Ok(objects().events.get(event)?.last.clone())
}

calls! {
    fn cuStreamCreate(stream: &mut usize, _flags: u32) {
        require_primary()?;
        *stream = objects().streams.add(new_stream());
    }

    fn cuStreamDestroy_v2(stream: usize) {
        objects().streams.remove(stream)?;
    }

    fn cuStreamQuery(stream: CUstream) {
        let last = objects().last_of(stream)?;
        settle(last, false)?;
    }

    fn cuStreamSynchronize(stream: CUstream) {
        let last = objects().last_of(stream)?;
        settle(last, true)?;
    }

    fn cuCtxSynchronize() {
        let all = objects().pending.clone();
        all.into_iter().try_for_each(|it| settle(Some(it), true))?;
    }

    fn cuStreamWaitEvent(stream: CUstream, event: usize, flags: u32) {
        let mut objects = objects();
        let (ours, theirs) = (objects.stream(stream)?, objects.events.get(event)?.captured.clone());
        match (objects.captured(ours)?, theirs) {
            (Some(_), _) if flags == CU_EVENT_WAIT_EXTERNAL => objects.enqueue(stream, Work::Wait(event))?,
            (None, None) => objects.enqueue(stream, Work::Wait(event))?,
            (Some(point), None) => objects.invalidate(point.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION)?,
            (point, Some(Captured { capture, mut nodes })) => {
                nodes.extend(point.into_iter().flat_map(|it| it.nodes));
                nodes.sort_unstable();
                nodes.dedup();
                objects.streams.get_mut(ours)?.captured = Some(Captured { capture, nodes });
            }
        }
    }

    fn cuEventCreate(event: &mut usize, _flags: u32) {
        current()?;
        *event = objects().events.add(Event::default());
    }

    fn cuEventDestroy_v2(event: usize) {
        objects().events.remove(event)?;
    }

    fn cuEventRecord(event: usize, stream: CUstream) {
        objects().record(event, stream, 0)?;
    }

    fn cuEventRecordWithFlags(event: usize, stream: CUstream, flags: u32) {
        objects().record(event, stream, flags)?;
    }

    fn cuEventQuery(event: usize) {
        settle(last_record(event)?, false)?;
    }

    fn cuEventSynchronize(event: usize) {
        settle(last_record(event)?, true)?;
    }

    fn cuEventElapsedTime(millis: &mut f32, start: usize, end: usize) {
        let time = |event| last_record(event)?.ok_or(CUDA_ERROR_INVALID_HANDLE)?.time().ok_or(CUDA_ERROR_NOT_READY);
        *millis = (time(end)? - time(start)?).as_secs_f32() * 1e3;
    }

    fn cuMemAllocAsync(address: &mut u64, bytes: usize, stream: CUstream) {
        *address = memory().reserve(bytes)?;
        enqueue(stream, Work::Alloc(*address, bytes))?;
    }

    fn cuMemFreeAsync(address: u64, stream: CUstream) {
        enqueue(stream, Work::Free(address))?;
    }

    fn cuLaunchHostFunc(stream: CUstream, function: CUhostFn, data: *mut c_void) {
        objects().enqueue(stream, Work::Host(host(function, data)))?;
    }

    fn cuLaunchKernelEx(config: &CUlaunchConfig, func: CUfunction, kernel_params: *mut *mut c_void, _extra: *mut c_void) {
        let CUlaunchConfig { grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z, shared_mem_bytes, .. } = *config;
        let params = CUDA_KERNEL_NODE_PARAMS {
            func, grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z, shared_mem_bytes, kernel_params,
            ..Default::default()
        };
        // SAFETY: the driver asks for the same arguments, and for as many attributes as are stated.
        let (mut kernel, attributes) = unsafe { (objects().kernel(&params)?, list(config.attrs, config.num_attrs as usize)) };
        attributes.iter().for_each(|it| kernel.set_attribute(it.id, &it.value));
        enqueue(config.h_stream, Work::Kernel(kernel))?;
    }

    fn cuMemsetD8Async(dst: u64, value: u8, count: usize, stream: CUstream) {
        fill(dst, 0, (value.into(), 1), [count, 1], stream)?;
    }

    fn cuMemsetD16Async(dst: u64, value: u16, count: usize, stream: CUstream) {
        fill(dst, 0, (value.into(), 2), [count, 1], stream)?;
    }

    fn cuMemsetD32Async(dst: u64, value: u32, count: usize, stream: CUstream) {
        fill(dst, 0, (value, 4), [count, 1], stream)?;
    }

    fn cuMemsetD2D8Async(dst: u64, pitch: usize, value: u8, width: usize, height: usize, stream: CUstream) {
        fill(dst, pitch, (value.into(), 1), [width, height], stream)?;
    }

    fn cuMemsetD2D16Async(dst: u64, pitch: usize, value: u16, width: usize, height: usize, stream: CUstream) {
        fill(dst, pitch, (value.into(), 2), [width, height], stream)?;
    }

    fn cuMemsetD2D32Async(dst: u64, pitch: usize, value: u32, width: usize, height: usize, stream: CUstream) {
        fill(dst, pitch, (value, 4), [width, height], stream)?;
    }

    fn cuMemcpyAsync(dst: u64, src: u64, bytes: usize, stream: CUstream) {
        copy(dst, src, bytes, stream)?;
    }

    fn cuMemcpyDtoHAsync_v2(dst: *mut c_void, src: u64, bytes: usize, stream: CUstream) {
        require(memory().find(src).is_some())?;
        copy(dst.expose_provenance() as u64, src, bytes, stream)?;
    }

    fn cuMemcpy3DAsync_v2(copy: &CUDA_MEMCPY3D, stream: CUstream) {
        enqueue(stream, Work::Copy(Params(*copy)))?;
    }
}
