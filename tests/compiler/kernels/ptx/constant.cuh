#pragma once

constexpr float kConstant = 2.0f;
