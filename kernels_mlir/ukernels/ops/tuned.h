// The microkernels of a target that has its own tiles.
#pragma once
#include "ops/attention.h"
#include "ops/gate.h"
#include "ops/latent_attention.h"
#include "ops/limits.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "ops/portable.h"
