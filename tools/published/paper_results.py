"""The published results of MICL (Li, Zhu, Huang, Xu and Kuo). Per-class rows are in VOC class order."""

# fmt: off
TABLE_1 = [61.2, 51.9, 47.1, 13.5, 10.1, 52.1, 56.9, 71.0, 7.6, 36.4,
           49.7, 64.5, 63.0, 57.8, 27.9, 16.6, 30.4, 53.8, 41.1, 40.3], 42.6
TABLE_2 = [85.3, 58.4, 68.5, 30.4, 20.9, 67.2, 77.1, 84.6, 24.3, 69.5,
           51.5, 80.0, 79.8, 85.3, 46.2, 44.9, 52.1, 64.6, 61.3, 60.0], 60.5
TABLE_3_AP = [65.5, 57.3, 53.4, 5.4, 11.5, 48.8, 45.4, 80.5, 7.6, 35.2,
              25.3, 75.8, 59.5, 68.8, 18.0, 17.0, 24.7, 37.7, 25.8, 14.1], 38.9
TABLE_3_CORLOC = [84.9, 78.6, 76.9, 30.1, 32.6, 80.0, 69.7, 90.6, 32.1, 67.7,
                  47.4, 85.5, 85.3, 85.9, 41.4, 50.7, 62.8, 62.7, 57.9, 41.7], 63.2
# fmt: on
VOC07_ON_VOC12_VAL = 37.8

TABLE_4 = {"MSC": (42.5, 32.0), "SSG": (53.4, 36.4), "MIL": (54.4, 38.3), "MICL": (60.5, 42.6)}
TABLE_5 = {"Subset": (72.9, 38.0), "SSG": (53.2, 36.3), "MSC": (42.4, 32.0)}
"""CorLoc, then mAP."""

TABLE_5_SOURCES = {"Subset": "selected", "SSG": "segmenter", "MSC": "detector"}
"""The source of each column's boxes, as named in the first entry of `rounds` in `metrics.json`."""
