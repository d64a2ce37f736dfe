//! Encodes metrics as TensorBoard event records. Scalars need so few protobuf fields that they are encoded by hand.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::runs::metrics::MetricsRow;

pub const FILE: &str = "events.out.tfevents.0.loradeck";

/// The numbers of the fields that are written, from TensorBoard's event.proto and summary.proto.
const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE_VALUE: u8 = 2;

/// The version record with which an event file must begin.
pub fn file_header() -> Vec<u8> {
    event(0, EVENT_FILE_VERSION, b"brain.Event:2")
}

/// A row's numbers as `Event { summary: Summary { value: [Value { tag, simple_value }, …] } }`, or no bytes if it has
/// none.
pub fn scalars(row: &MetricsRow) -> Vec<u8> {
    let mut summary = Message::default();
    for (tag, number) in row.scalars() {
        let mut value = Message::default();
        value.add_bytes(VALUE_TAG, tag.as_bytes());
        value.add_f32(VALUE_SIMPLE_VALUE, number as f32);
        summary.add_bytes(SUMMARY_VALUE, &value.bytes);
    }

    if summary.bytes.is_empty() {
        return Vec::new();
    }
    event(row.step, EVENT_SUMMARY, &summary.bytes)
}

/// The record of an `Event { wall_time, step, … }` whose one other `field` holds `content`.
fn event(step: usize, field: u8, content: &[u8]) -> Vec<u8> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();

    let mut event = Message::default();
    event.add_f64(EVENT_WALL_TIME, now.as_secs_f64());
    event.add_integer(EVENT_STEP, step);
    event.add_bytes(field, content);
    tf_record(&event.bytes)
}

/// Frames `data` as a TFRecord, with its length and a checksum of each.
fn tf_record(data: &[u8]) -> Vec<u8> {
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &masked_checksum(&length), data, &masked_checksum(data)].concat()
}

/// The CRC-32C of the bytes, masked as the TFRecord format defines.
fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// How a protobuf field's value is laid out.
enum WireType {
    Varint = 0,
    Fixed64 = 1,
    LengthDelimited = 2,
    Fixed32 = 5,
}

/// A protobuf message that is being encoded.
#[derive(Default)]
struct Message {
    bytes: Vec<u8>,
}

impl Message {
    fn add_integer(&mut self, field: u8, value: usize) {
        self.push_key(field, WireType::Varint);
        self.push_varint(value);
    }

    fn add_f32(&mut self, field: u8, value: f32) {
        self.push_key(field, WireType::Fixed32);
        self.bytes.extend(value.to_le_bytes());
    }

    fn add_f64(&mut self, field: u8, value: f64) {
        self.push_key(field, WireType::Fixed64);
        self.bytes.extend(value.to_le_bytes());
    }

    /// Adds a string or a nested message.
    fn add_bytes(&mut self, field: u8, value: &[u8]) {
        self.push_key(field, WireType::LengthDelimited);
        self.push_varint(value.len());
        self.bytes.extend(value);
    }

    fn push_key(&mut self, field: u8, wire_type: WireType) {
        self.bytes.push((field << 3) | wire_type as u8);
    }

    /// Writes seven bits in each byte, lowest first. The eighth says that more follow.
    fn push_varint(&mut self, mut value: usize) {
        while value >= 128 {
            self.bytes.push(value as u8 | 128);
            value >>= 7;
        }
        self.bytes.push(value as u8);
    }
}
