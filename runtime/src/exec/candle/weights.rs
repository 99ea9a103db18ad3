//! Loading the graph's weights as Candle tensors.

use std::collections::BTreeSet;

use candle_core::quantized::{GgmlDType, QMatMul, QStorage, QTensor};
use tallow_kernels::formats::{Format, quantize};
use tallow_models::graph::{Graph, Weight};

use super::Backend;
use crate::Error;
use crate::exec::ReadRows;

/// The format that Candle runs a weight in, as Tallow names it and as Candle does.
fn held_as(format: Format, on_gpu: bool) -> (Format, GgmlDType) {
    match format {
        Format::F16 if on_gpu => (format, GgmlDType::F16),
        // Candle multiplies only tensors of the same type, and activations are f32.
        Format::F32 | Format::F16 | Format::BF16 => (Format::F32, GgmlDType::F32),
        Format::Q4_0 => (format, GgmlDType::Q4_0),
        Format::Q4_1 => (format, GgmlDType::Q4_1),
        Format::Q5_0 => (format, GgmlDType::Q5_0),
        Format::Q5_1 => (format, GgmlDType::Q5_1),
        Format::Q2_K => (format, GgmlDType::Q2K),
        Format::Q3_K => (format, GgmlDType::Q3K),
        Format::Q4_K => (format, GgmlDType::Q4K),
        Format::Q5_K => (format, GgmlDType::Q5K),
        Format::Q6_K => (format, GgmlDType::Q6K),
        // The formats that Candle lacks become Q8_0, whose rounding error is small beside that of their few bits.
        _ => (Format::Q8_0, GgmlDType::Q8_0),
    }
}

/// The bytes of a weight in the format that Candle runs it in.
pub(super) fn held_bytes(weight: &Weight, on_gpu: bool) -> usize {
    weight.rows * held_as(weight.format, on_gpu).0.bytes(weight.cols)
}

/// The memory that the weights take on this executor.
pub(super) fn total_bytes(graph: &Graph, on_gpu: bool) -> usize {
    let bytes = |weight: &Weight| {
        let format = held_as(weight.format, on_gpu).0;
        // On some CPUs Candle keeps a repacked copy of these beside the original.
        let copies = if !on_gpu && matches!(format, Format::Q4_K | Format::Q6_K | Format::Q8_0) { 2 } else { 1 };
        copies * held_bytes(weight, on_gpu)
    };
    graph.weights.iter().map(bytes).sum()
}

/// Loads each weight as a list of tensors: one for each expert or head that has its own matrix, and otherwise one.
pub(super) fn load(graph: &Graph, read_rows: &ReadRows, backend: &Backend) -> Result<Vec<Vec<QMatMul>>, Error> {
    let on_gpu = backend.device.is_cuda();
    let formats: BTreeSet<_> =
        graph.weights.iter().map(|weight| (weight.format, held_as(weight.format, on_gpu).0)).collect();
    for (from, to) in formats.into_iter().filter(|(from, to)| from != to) {
        tracing::info!("Candle cannot run {from} weights, so they are converted to {to} on load");
    }
    let mut loaded = Vec::new();
    for (weight, parts) in graph.weights.iter().zip(graph.matrix_parts()) {
        let parts = parts.unwrap_or(1);
        let rows_per_part = weight.rows / parts;
        let mut tensors = Vec::new();
        for part in 0..parts {
            let rows = part * rows_per_part..(part + 1) * rows_per_part;
            tensors.push(load_one(weight, rows, read_rows, backend)?);
        }
        loaded.push(tensors);
    }
    Ok(loaded)
}

fn load_one(
    weight: &Weight,
    rows: std::ops::Range<usize>,
    read_rows: &ReadRows,
    backend: &Backend,
) -> Result<QMatMul, Error> {
    let device = &backend.device;
    let (format, dtype) = held_as(weight.format, device.is_cuda());
    let mut bytes = Vec::new();
    read_rows(weight, rows.clone(), &mut bytes)?;
    if format != weight.format {
        let stored = std::mem::take(&mut bytes);
        let mut values = vec![0.0; weight.cols];
        for row in stored.chunks_exact(weight.format.bytes(weight.cols)) {
            weight.format.dequantize(row, &mut values);
            quantize(format, &values, &mut bytes).map_err(|cause| Error::Unsupported(cause.to_string()))?;
        }
    }
    // Candle casts the bytes to its blocks, so they must be aligned as those are.
    let words: Vec<u32> = bytemuck::pod_collect_to_vec(&bytes);
    let aligned = &bytemuck::cast_slice(&words)[..bytes.len()];
    drop(bytes);
    QStorage::from_data(aligned.into(), device, dtype)
        .and_then(|storage| QTensor::new(storage, (rows.len(), weight.cols)))
        .and_then(|tensor| match dtype {
            GgmlDType::F16 => tensor.dequantize_f16(device).map(QMatMul::TensorF16),
            _ => QMatMul::from_qtensor(tensor),
        })
        .map_err(|cause| backend.explain(cause))
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Module, Tensor};
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Random blocks whose values are of a weight's size, and those values.
    fn random_weights(format: Format, len: usize, random: &mut StdRng) -> (Vec<u8>, Vec<f32>) {
        let mut bytes = Vec::new();
        let mut values = Vec::new();
        while values.len() < len {
            let block: Vec<u8> = (0..format.block_bytes()).map(|_| random.random()).collect();
            let mut decoded = vec![0.0; format.block_len()];
            format.dequantize(&block, &mut decoded);
            if decoded.iter().all(|value| value.abs() < 1.0) && decoded.iter().any(|value| value.abs() > 0.2) {
                bytes.extend(block);
                values.extend(decoded);
            }
        }
        (bytes, values)
    }

    #[test]
    fn every_format_serves_as_a_table_and_as_a_matrix() -> candle_core::Result<()> {
        let mut random = StdRng::seed_from_u64(3);
        let device = Device::Cpu;
        let rows = 32;
        let cols = 512;
        let size = |tensor: Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
        for format in Format::all() {
            let (bytes, values) = random_weights(format, rows * cols, &mut random);
            let read = |_: &Weight, _, out: &mut Vec<u8>| {
                out.extend(&bytes);
                Ok(())
            };
            let loaded = load_one(
                &Weight { name: String::new(), rows, cols, format, transform: Default::default() },
                0..rows,
                &read,
                &Backend { device: Device::Cpu, gpu: None },
            )
            .unwrap();
            let exact = Tensor::from_vec(values, (rows, cols), &device)?;
            let x = Tensor::from_iter((0..3 * cols).map(|_| random.random_range(-1f32..1.0)), &device)?;
            let x = x.reshape((3, cols))?;
            let ids = Tensor::new(&[31u32, 2], &device)?;
            for (got, expected) in
                [(loaded.embedding(&ids)?, exact.index_select(&ids, 0)?), (loaded.forward(&x)?, x.matmul(&exact.t()?)?)]
            {
                let error = size((got - &expected)?)? / size(expected)?;
                assert!(error < 0.015, "{format} is off by {error}");
            }
        }
        Ok(())
    }
}
