"""`model="flexible"`: a linear model, boosted trees and a Gaussian process, averaged by their recent errors."""
