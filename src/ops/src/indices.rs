//! A batch's indices on the device. They are joined on the host and uploaded once, since each upload stalls a GPU.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};

use crate::{
    Packing,
    once::get_or_try_init,
    packing::{Segment, TokenIndices},
};

/// What a pass needs of a batch, as u32 tensors.
pub struct BatchIndices {
    /// The packed token ids.
    pub ids: Tensor,
    /// For each trained token, the packed token that predicts it.
    pub sources: Selection,
    /// For each trained token, its id.
    pub targets: Tensor,
}

/// The row indices of a gather, which may repeat, with the reverse map that its backward pass needs.
#[derive(Clone)]
pub struct Selection {
    pub rows: Tensor,
    /// The reverse map: row r is at `places[starts[r]..starts[r + 1]]` of `rows`.
    pub(crate) starts: Tensor,
    pub(crate) places: Tensor,
    /// The same two lists on the host, if they were made there.
    pub(crate) on_host: Option<Arc<[Vec<u32>; 2]>>,
}

impl BatchIndices {
    /// Uploads these lists together with the packing's own. `sources` and `targets` may be empty.
    pub fn upload(packing: &Packing, ids: &[u32], sources: &[u32], targets: &[u32], device: &Device) -> Result<Self> {
        let on_host = reverse(sources, packing.tokens())?;
        let own = packing.token_lists();
        let lists =
            [&own[0], &own[1], &own[2], &own[3], &own[4], &own[5], ids, targets, sources, &on_host[0], &on_host[1]];
        let [own @ .., ids, targets, rows, starts, places] = upload(lists, device)?;
        packing.on_device.get_or_init(|| TokenIndices::new(own));
        Ok(Self { ids, targets, sources: Selection { rows, starts, places, on_host: Some(on_host.into()) } })
    }
}

impl Packing {
    /// Each packed token's position in its row, as a u32 tensor.
    pub fn positions_on(&self, device: &Device) -> Result<&Tensor> {
        Ok(&self.indices(device)?.positions)
    }

    /// The packing's indices on the device. They are uploaded here unless a [`BatchIndices`] has brought them along.
    pub(crate) fn indices(&self, device: &Device) -> Result<&TokenIndices> {
        get_or_try_init(&self.on_device, || {
            upload(self.token_lists().each_ref().map(Vec::as_slice), device).map(TokenIndices::new)
        })
    }

    /// The fields of [`TokenIndices`], in order.
    fn token_lists(&self) -> [Vec<u32>; 6] {
        let bounds = [0].into_iter().chain(self.segments().iter().map(|segment| segment.tokens.end));
        let gap = |segment: &Segment| [self.stem_of(segment).end as u32, segment.tokens.start as u32];
        [
            self.positions().map(|position| position as u32).collect(),
            self.token_segments().map(|segment| segment.subtree_end as u32).collect(),
            self.keys().iter().flat_map(|key| [key.0 as u32, (key.0 >> 32) as u32]).collect(),
            bounds.map(|bound| bound as u32).collect(),
            self.segments().iter().map(|segment| segment.parent.map_or(u32::MAX, |parent| parent as u32)).collect(),
            self.token_segments().filter(|_| self.has_stems()).flat_map(gap).collect(),
        ]
    }
}

impl TokenIndices {
    fn new([positions, row_ends, keys, bounds, parents, gaps]: [Tensor; 6]) -> Self {
        Self { positions, row_ends, keys, bounds, parents, gaps }
    }
}

/// The `starts` and `places` of a selection among `count` rows.
fn reverse(rows: &[u32], count: usize) -> Result<[Vec<u32>; 2]> {
    let mut starts = vec![0; count + 1];
    for &row in rows {
        let Some(next) = starts.get_mut(row as usize + 1) else { bail!("there is no row {row} among {count}") };
        *next += 1;
    }
    for row in 0..count {
        starts[row + 1] += starts[row];
    }
    let mut places: Vec<_> = (0..rows.len() as u32).collect();
    places.sort_by_key(|&place| rows[place as usize]);
    Ok([starts, places])
}

/// Uploads the lists in one transfer, and returns each as a view of that tensor.
pub(crate) fn upload<const N: usize>(lists: [&[u32]; N], device: &Device) -> Result<[Tensor; N]> {
    let joined = Tensor::new(lists.concat(), device)?;
    let mut views = lists.map(|_| joined.clone());
    let mut start = 0;
    for (view, list) in views.iter_mut().zip(lists) {
        *view = joined.narrow(0, start, list.len())?;
        start += list.len();
    }
    Ok(views)
}
