//! TensorBoard's event records. The few protobuf fields that scalars need are written out here.

use std::time::{SystemTime, UNIX_EPOCH};

use super::metrics::Row;

pub const FILE: &str = "events.out.tfevents.0.loradeck";

/// The record that a file begins with.
pub fn opening() -> Vec<u8> {
    event(0, &nested(3, b"brain.Event:2"))
}

/// `Event { summary: Summary { value: [Value { tag, simple_value }, …] } }`
pub fn scalars(row: &Row) -> Vec<u8> {
    let value = |(tag, value): (&str, f64)| {
        nested(1, &[&nested(1, tag.as_bytes())[..], &[2 << 3 | 5], &(value as f32).to_le_bytes()].concat())
    };
    let summary: Vec<u8> = row.scalars().flat_map(value).collect();
    if summary.is_empty() { summary } else { event(row.step, &nested(5, &summary)) }
}

/// `Event { wall_time, step, … }`, framed by its length and two checksums.
fn event(step: usize, rest: &[u8]) -> Vec<u8> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let data = [&[1 << 3 | 1], &now.to_le_bytes()[..], &[2 << 3], &varint(step), rest].concat();
    let length = (data.len() as u64).to_le_bytes();
    let masked = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    [&length[..], &masked(&length), &data, &masked(&data)].concat()
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2], &varint(bytes.len())[..], bytes].concat()
}

fn varint(value: usize) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}
