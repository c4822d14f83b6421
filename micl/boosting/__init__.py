"""Multiple-instance boosting of stumps on gradient histograms (Ali and Saenko, 2014)."""
