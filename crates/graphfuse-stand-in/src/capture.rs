//! Capturing streams, and the calls that spoil a capture.

use std::cell::Cell;

use graphfuse_sys::*;

use crate::call::{IS_FAILING, Outcome, require};
use crate::context::require_primary;
use crate::objects::{Capture, Captured, Graph, Objects, objects};
use crate::work::Work;

thread_local!(static MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) });

/// For allocating, freeing and waiting, which invalidate the captures that this thread's mode minds.
pub(crate) fn refuse_in_capture() -> Outcome {
    let (mode, mut outcome) = (MODE.get(), Ok(()));
    for capture in objects().captures.0.values_mut() {
        let is_minded = match capture.thread == std::thread::current().id() {
            true => ![mode, capture.mode].contains(&CU_STREAM_CAPTURE_MODE_RELAXED),
            false => [mode, capture.mode] == [CU_STREAM_CAPTURE_MODE_GLOBAL; 2],
        };
        if is_minded {
            (capture.is_valid, outcome) = (false, Err(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        }
    }
    outcome
}

impl Objects {
    /// Where a stream stands in its capture. It is an error if that has been invalidated.
    pub fn captured(&self, stream: usize) -> Outcome<Option<Captured>> {
        match self.streams.get(stream)?.captured.clone() {
            Some(it) if !self.captures.get(it.capture)?.is_valid => {
                Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
            }
            other => Ok(other),
        }
    }

    pub fn invalidate(&mut self, capture: usize, status: CUresult) -> Outcome {
        self.captures.get_mut(capture)?.is_valid = false;
        Err(status)
    }

    pub fn capture(
        &mut self,
        stream: usize,
        Captured { capture, nodes }: Captured,
        work: Work,
    ) -> Outcome {
        let after = nodes.into_iter().map(|it| (it, CUgraphEdgeData::default()));
        let nodes =
            vec![self.add_node(self.captures.get(capture)?.graph, after.collect(), work)?];
        self.streams.get_mut(stream)?.captured = Some(Captured { capture, nodes });
        Ok(())
    }

    fn status(&mut self, stream: CUstream) -> Outcome<CUstreamCaptureStatus> {
        let stream = self.stream(stream)?;
        Ok(match self.captured(stream) {
            Ok(None) => CU_STREAM_CAPTURE_STATUS_NONE,
            Ok(Some(_)) => CU_STREAM_CAPTURE_STATUS_ACTIVE,
            Err(_) => CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        })
    }

    fn end(&mut self, stream: usize) -> Outcome<usize> {
        let captured = self.streams.get(stream)?.captured.clone();
        let Captured { capture, mut nodes } = captured.ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        let streams = self.streams.0.values_mut().map(|it| &mut it.captured);
        for point in streams.chain(self.events.0.values_mut().map(|it| &mut it.captured)) {
            point.take_if(|it| it.capture == capture);
        }
        let Capture {
            graph, is_valid, ..
        } = self.captures.remove(capture)?;
        let all = &self.graphs.get(graph)?.nodes;
        nodes.extend(
            all.iter()
                .flat_map(|it| &self.nodes.0[it].after)
                .map(|it| it.0),
        );
        let status = match () {
            () if !is_valid => CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            () if !all.iter().all(|it| nodes.contains(it)) => CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            () if IS_FAILING.get() => CUDA_ERROR_UNKNOWN,
            () => return Ok(graph),
        };
        self.destroy_graph(graph).and(Err(status))
    }
}

calls! {
    fn cuThreadExchangeStreamCaptureMode(mode: &mut CUstreamCaptureMode) {
        *mode = MODE.replace(*mode);
    }

    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode) {
        require_primary()?;
        let objects = &mut *objects();
        require(objects.status(stream)? == CU_STREAM_CAPTURE_STATUS_NONE && stream.0.addr() > 1)?;
        let (graph, thread) = (objects.graphs.add(Graph::default()), std::thread::current().id());
        let capture = objects.captures.add(Capture { graph, mode, thread, is_valid: true });
        let stream = objects.stream(stream)?;
        objects.streams.get_mut(stream)?.captured = Some(Captured { capture, nodes: Vec::new() });
    }

    fn cuStreamEndCapture(stream: CUstream, graph: &mut usize) {
        let mut objects = objects();
        *graph = objects.stream(stream).and_then(|it| objects.end(it))?;
    }

    fn cuStreamIsCapturing(stream: CUstream, status: &mut CUstreamCaptureStatus) {
        *status = objects().status(stream)?;
    }

    fn cuStreamGetCaptureInfo_v3(stream: CUstream, status: &mut CUstreamCaptureStatus, id: &mut u64, graph: &mut usize) {
        let mut objects = objects();
        *status = objects.status(stream)?;
        if let Ok(Some(it)) = objects.stream(stream).and_then(|it| objects.captured(it)) {
            (*id, *graph) = (it.capture as u64, objects.captures.get(it.capture)?.graph);
        }
    }
}
