//! Decides which one format a data set's files are in, so that stray files of other formats are not taken for rows.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use super::patterns::base_name;
use crate::{
    error::{Result, bail},
    text::quote,
};

/// The extensions that the datasets library takes for data, and that are not read here.
const OTHER_EXTENSIONS: &str = "\
    zip arrow geoparquet gpq conll conllu tar xml hdf5 h5 eval toml md lance tsfile vortex \
    fa fasta fna ffn faa frn afa gb gbk genbank fq fastq";
/// Those of images, sound, video and the like, which it also knows in upper case.
const MEDIA_EXTENSIONS: &str = "\
    pdb ent cif mmcif blp bmp dib bufr cur pcx dcx dds ps eps fit fits fli flc ftc ftu gbr gif grib png apng jp2 j2k jpc \
    jpf jpx j2c icns ico im iim tif tiff jfif jpe jpg jpeg mpg mpeg msp pcd pxr pbm pgm ppm pnm psd bw rgb rgba sgi ras \
    tga icb vda vst webp wmf emf xbm xpm aiff au avr caf flac htk svx mat4 mat5 mpc2k ogg paf pvf raw rf64 sd2 sds ircam \
    voc w64 wav nist wavex wve xi mp3 opus 3gp 3g2 avi asf flv mp4 mov m4v mkv webm f4v wmv wma ogm mxf nut glb gltf ply \
    stl pdf nii";

static UNREAD_EXTENSIONS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let all = format!("{OTHER_EXTENSIONS} {MEDIA_EXTENSIONS} {}", MEDIA_EXTENSIONS.to_uppercase());
    all.split(' ').map(String::from).collect()
});

/// The extensions that win a tie, from the weakest to the strongest. Among any others, the last in the alphabet wins.
const TIE_ORDER: [&str; 7] = ["csv", "json", "jsonl", "arrow", "vortex", "lance", "parquet"];

/// Files that usually describe other files. They decide the format only if there are no others.
const METADATA_FILES: [&str; 3] = ["metadata.csv", "metadata.jsonl", "metadata.parquet"];

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Parquet,
    Json,
    Table,
    Text,
}

impl Format {
    fn of_extension(extension: &str) -> Option<Self> {
        match extension {
            "parquet" => Some(Self::Parquet),
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Table),
            "txt" => Some(Self::Text),
            _ => None,
        }
    }

    /// The format that a file's name gives, if it is one that is read.
    pub fn of_file(file: &str) -> Option<Self> {
        extensions(file).rev().find_map(Self::of_extension)
    }

    /// The format of most of the files. It is an error if that one is not read.
    pub fn of_most(files: &[&str]) -> Result<Self> {
        let has_other_than_metadata = files.iter().any(|file| !is_metadata(file));
        let mut counts = HashMap::<String, usize>::new();
        for file in files {
            if has_other_than_metadata && is_metadata(file) {
                continue;
            }
            for extension in extensions(file).filter(|extension| is_known(extension)) {
                *counts.entry(extension.to_lowercase()).or_default() += 1;
            }
        }

        // The tuples are compared in this order. A `tie_rank` of `None` is below any other.
        let ranked = counts.iter().map(|(extension, count)| {
            let tie_rank = TIE_ORDER.iter().position(|preferred| preferred == extension);
            (count, tie_rank, extension)
        });
        let Some((_, _, extension)) = ranked.max() else { bail!("it has no data file") };
        match Self::of_extension(extension) {
            Some(format) => Ok(format),
            None => bail!(
                "its files are mostly {}, which cannot be read; `data_files` can name others",
                quote(&format!(".{extension}"))
            ),
        }
    }

    /// Whether the datasets library would read this file in a data set of this format. It unpacks archives, in any
    /// format.
    pub fn takes(self, file: &str) -> bool {
        extensions(file).any(|extension| extension == "zip" || Self::of_extension(extension) == Some(self))
    }
}

/// All that follows a dot in a file's name, as `jsonl` and `gz` do in `rows.jsonl.gz`.
fn extensions(file: &str) -> impl DoubleEndedIterator<Item = &str> {
    let after_stem = base_name(file).split_once('.').unwrap_or_default().1;
    after_stem.split('.')
}

fn is_known(extension: &str) -> bool {
    Format::of_extension(extension).is_some() || UNREAD_EXTENSIONS.contains(extension)
}

fn is_metadata(file: &str) -> bool {
    METADATA_FILES.contains(&base_name(file))
}

/// Whether the library takes a file for data, in any format.
pub fn is_data(file: &str) -> bool {
    extensions(file).any(is_known)
}
