#pragma once

#define __constant__
