//! A batch's indices on the device. They are joined on the host and uploaded once, since each upload stalls a GPU.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};

use crate::{Packing, once::get_or_try_init, packing::TokenIndices, random::Key};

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
    /// The reverse map: `places[starts[r]..starts[r + 1]]` are the positions in `rows` that hold the index r.
    pub(crate) starts: Tensor,
    pub(crate) places: Tensor,
    /// The same two lists on the host, if they were made there.
    pub(crate) on_host: Option<Arc<ReverseMap>>,
}

/// The `starts` and `places` of a [`Selection`], on the host.
pub(crate) type ReverseMap = [Vec<u32>; 2];

impl BatchIndices {
    /// Uploads these lists together with the packing's own. `sources` and `targets` may be empty.
    pub fn upload(packing: &Packing, ids: &[u32], sources: &[u32], targets: &[u32], device: &Device) -> Result<Self> {
        let reverse_map = build_reverse_map(sources, packing.tokens())?;
        let TokenIndices { positions, row_ends, keys, bounds, parents, gaps } = &packing.indices_on_host();
        let [starts, places] = &reverse_map;

        let lists = [positions, row_ends, keys, bounds, parents, gaps, ids, targets, sources, starts, places];
        let [positions, row_ends, keys, bounds, parents, gaps, ids, targets, rows, starts, places] =
            upload(lists, device)?;

        packing.on_device.get_or_init(|| TokenIndices { positions, row_ends, keys, bounds, parents, gaps });
        let sources = Selection { rows, starts, places, on_host: Some(Arc::new(reverse_map)) };
        Ok(Self { ids, sources, targets })
    }
}

impl Packing {
    /// Each packed token's position in its row, as a u32 tensor.
    pub fn positions_on(&self, device: &Device) -> Result<&Tensor> {
        Ok(&self.indices(device)?.positions)
    }

    /// The packing's indices on the device. They are uploaded here unless a [`BatchIndices`] has brought them along.
    pub(crate) fn indices(&self, device: &Device) -> Result<&TokenIndices> {
        get_or_try_init(&self.on_device, || self.indices_on_host().upload(device))
    }

    fn indices_on_host(&self) -> TokenIndices<Vec<u32>> {
        let positions = self.positions().map(|position| position as u32).collect();
        let row_ends = self.token_segments().map(|segment| segment.subtree_end as u32).collect();
        // Each 64-bit key becomes two words, the low one first.
        let keys = self.keys().iter().flat_map(|&Key(key)| [key as u32, (key >> 32) as u32]).collect();

        let mut bounds = vec![0];
        let mut parents = Vec::new();
        for segment in self.segments() {
            bounds.push(segment.tokens.end as u32);
            parents.push(segment.parent.map_or(u32::MAX, |parent| parent as u32));
        }

        // A token does not see the other rows that lie between the end of its stem and the start of its segment.
        let mut gaps = Vec::new();
        if self.has_stems() {
            for segment in self.token_segments() {
                gaps.push(self.stem_of(segment).end as u32);
                gaps.push(segment.tokens.start as u32);
            }
        }
        TokenIndices { positions, row_ends, keys, bounds, parents, gaps }
    }
}

impl TokenIndices<Vec<u32>> {
    fn upload(&self, device: &Device) -> Result<TokenIndices> {
        let Self { positions, row_ends, keys, bounds, parents, gaps } = self;
        let [positions, row_ends, keys, bounds, parents, gaps] =
            upload([positions, row_ends, keys, bounds, parents, gaps], device)?;
        Ok(TokenIndices { positions, row_ends, keys, bounds, parents, gaps })
    }
}

/// The reverse map of a selection among `count` rows.
fn build_reverse_map(rows: &[u32], count: usize) -> Result<ReverseMap> {
    // Each row is counted in the entry after its own, so the running sums are where the rows start.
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

    // The clones only fill the array until the views replace them.
    let mut views: [Tensor; N] = std::array::from_fn(|_| joined.clone());
    let mut start = 0;
    for (view, list) in views.iter_mut().zip(lists) {
        *view = joined.narrow(0, start, list.len())?;
        start += list.len();
    }
    Ok(views)
}
