//! Activation functions that an attribute names.

use frit_ir::{ExprBuilder, Reg, Result, Unary, bail};

use frit_nn::compose::clamp;

#[derive(Clone, Copy)]
pub(in crate::onnx::ops) enum Activation {
    Plain(Unary),
    Clip(f64, f64),
    Affine(f64, f64),
    HardSigmoid(f64, f64),
    ScaledTanh(f64, f64),
    ParametricSoftplus(f64, f64),
    LeakyRelu(f64),
    ThresholdedRelu(f64),
    Elu(f64),
    Selu(f64, f64),
    Softsign,
}

impl Activation {
    /// The function of this name. It takes as many alphas and betas as it has parameters.
    pub fn named(name: &str, alphas: &mut &[f32], betas: &mut &[f32]) -> Result<Self> {
        let mut alpha = |default: f32| f64::from(*alphas.split_off_first().unwrap_or(&default));
        let mut beta = |default: f32| f64::from(*betas.split_off_first().unwrap_or(&default));
        Ok(match name.to_ascii_lowercase().as_str() {
            "sigmoid" => Self::Plain(Unary::Sigmoid),
            "tanh" => Self::Plain(Unary::Tanh),
            "softplus" => Self::Plain(Unary::Softplus),
            "relu" => Self::Clip(0.0, f64::INFINITY),
            "clip" => Self::Clip(alpha(f32::MIN), beta(f32::MAX)),
            "affine" => Self::Affine(alpha(1.0), beta(0.0)),
            "hardsigmoid" => Self::HardSigmoid(alpha(0.2), beta(0.5)),
            "scaledtanh" => Self::ScaledTanh(alpha(1.0), beta(1.0)),
            "parametricsoftplus" => Self::ParametricSoftplus(alpha(1.0), beta(1.0)),
            "leakyrelu" => Self::LeakyRelu(alpha(0.01)),
            "thresholdedrelu" => Self::ThresholdedRelu(alpha(1.0)),
            "elu" => Self::Elu(alpha(1.0)),
            "selu" => Self::Selu(alpha(1.673_263_2), beta(1.050_701)),
            "softsign" => Self::Softsign,
            _ => bail!(Unsupported, "the activation {name:?} is not supported"),
        })
    }

    pub fn apply(self, e: &mut ExprBuilder, x: Reg) -> Result<Reg> {
        match self {
            Self::Plain(function) => e.unary(function, x),
            Self::Clip(low, f64::INFINITY) => e.max(x, low),
            Self::Clip(low, high) => clamp(e, x, low, high),
            Self::Affine(alpha, beta) => e.mul(x, alpha).and_then(|scaled| e.add(scaled, beta)),
            Self::HardSigmoid(alpha, beta) => Self::Affine(alpha, beta).apply(e, x).and_then(|y| clamp(e, y, 0.0, 1.0)),
            Self::ScaledTanh(alpha, beta) | Self::ParametricSoftplus(alpha, beta) => {
                let function = if matches!(self, Self::ScaledTanh(..)) { Unary::Tanh } else { Unary::Softplus };
                let y = e.mul(x, beta).and_then(|scaled| e.unary(function, scaled))?;
                e.mul(y, alpha)
            }
            Self::LeakyRelu(alpha) => {
                let (is_negative, leaked) = (e.lt(x, 0.0)?, e.mul(x, alpha)?);
                e.select(is_negative, leaked, x)
            }
            Self::ThresholdedRelu(alpha) => e.lt(alpha, x).and_then(|passes| e.select(passes, x, 0.0)),
            Self::Elu(alpha) => {
                let (is_negative, power) = (e.lt(x, 0.0)?, e.unary(Unary::Exp, x)?);
                Self::Affine(alpha, -alpha).apply(e, power).and_then(|below| e.select(is_negative, below, x))
            }
            Self::Selu(alpha, gamma) => Self::Elu(alpha).apply(e, x).and_then(|unit| e.mul(unit, gamma)),
            Self::Softsign => {
                let divisor = e.unary(Unary::Abs, x).and_then(|magnitude| e.add(magnitude, 1.0))?;
                e.div(x, divisor)
            }
        }
    }
}
