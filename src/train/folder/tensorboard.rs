//! Encodes metrics as TensorBoard event records. Scalars need so few protobuf fields that they are encoded by hand.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::runs::metrics::MetricsRow;

pub const FILE: &str = "events.out.tfevents.0.loradeck";

/// The version record with which an event file must begin.
pub fn file_header() -> Vec<u8> {
    event(0, &length_delimited(3, b"brain.Event:2"))
}

/// A row's numbers as `Event { summary: Summary { value: [Value { tag, simple_value }, …] } }`, or no bytes if it has
/// none.
pub fn scalars(row: &MetricsRow) -> Vec<u8> {
    let value = |(tag, value): (String, f64)| {
        length_delimited(
            1,
            &[&length_delimited(1, tag.as_bytes())[..], &[2 << 3 | 5], &(value as f32).to_le_bytes()].concat(),
        )
    };
    let summary: Vec<u8> = row.scalars().flat_map(value).collect();
    if summary.is_empty() { summary } else { event(row.step, &length_delimited(5, &summary)) }
}

/// `Event { wall_time, step, … }` as a TFRecord, which frames it with its length and two checksums.
fn event(step: usize, rest: &[u8]) -> Vec<u8> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let data = [&[1 << 3 | 1], &now.to_le_bytes()[..], &[2 << 3], &varint(step), rest].concat();
    let length = (data.len() as u64).to_le_bytes();
    let masked = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    [&length[..], &masked(&length), &data, &masked(&data)].concat()
}

/// A protobuf field of wire type 2, which holds a string or a nested message.
fn length_delimited(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2], &varint(bytes.len())[..], bytes].concat()
}

fn varint(value: usize) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}
